#include "kernels/attention_sm80/attention.h"

#include "handlers/buffers.h"
#include "handlers/handler.h"

namespace nvfp4 {
namespace {

constexpr int64_t kMaxGridSize = 65535, kMaxElements = int64_t{1} << 30, kMaxSplits = 1024;

ffi::Error require(bool condition, const char* what) {
  return condition ? ffi::Error::Success() : invalid_argument(std::string("attention needs ") + what);
}

// Describes `heads` heads that start at `offset` in each row of `buffer`, which may hold other inputs too.
ffi::Error parse_input(const char* name, const Buffer& buffer, ffi::DataType type, const AttentionProblem& p,
                       int64_t offset, int64_t heads, AttentionInput* input) {
  NVFP4_RETURN_IF_ERROR(check_rank(name, buffer, 2));
  input->stride = buffer.dimensions()[1];
  NVFP4_RETURN_IF_ERROR(check_buffer(name, buffer, type, {p.batch, input->stride}));
  NVFP4_RETURN_IF_ERROR(require(offset >= 0 && offset + heads * p.head_dim <= input->stride &&
                                    input->stride % 8 == 0 && input->stride <= kMaxElements,
                                "rows of q, k and v that hold their heads, and are a multiple of 8 long"));
  input->data = data<uint16_t>(buffer) + offset;
  return ffi::Error::Success();
}

ffi::Error parse_gain(const char* name, OptionalOperands* optional, ffi::DataType type, int head_dim,
                      AttentionInput* input) {
  const auto gain = optional->take(name);
  if (!gain) return ffi::Error::Success();
  input->gain = gain->untyped_data();
  input->normalized = true;
  return check_buffer(name, *gain, type, {head_dim});
}

ffi::Error parse_cache(const Buffer& keys, const Buffer& values, AttentionProblem* p) {
  NVFP4_RETURN_IF_ERROR(check_rank("keys", keys, 4));
  const auto shape = keys.dimensions(), other = values.dimensions();
  const ffi::DataType type = keys.element_type();
  NVFP4_RETURN_IF_ERROR(require((type == ffi::BF16 || type == ffi::F16) && values.element_type() == type &&
                                    std::equal(shape.begin(), shape.end(), other.begin(), other.end()),
                                "keys and values of one shape, both BF16 or both F16"));
  NVFP4_RETURN_IF_ERROR(
      require(shape[0] <= kMaxGridSize && shape[1] <= kMaxElements && shape[2] <= kMaxGridSize,
              "at most 65535 sequences and KV heads, and 2^30 tokens"));
  NVFP4_RETURN_IF_ERROR(require(shape[3] % 8 == 0 && shape[3] <= kMaxAttentionHeadDim,
                                "a head size that is a multiple of 8, and at most 512"));
  p->type = type == ffi::BF16 ? DType::kBF16 : DType::kF16;
  p->batch = shape[0], p->capacity = shape[1], p->kv_heads = shape[2], p->head_dim = shape[3];
  p->keys = keys.untyped_data(), p->values = values.untyped_data();
  return ffi::Error::Success();
}

ffi::Error parse_rotation(const Buffer& cos, const Buffer& sin, AttentionProblem* p) {
  NVFP4_RETURN_IF_ERROR(check_rank("cos", cos, 2));
  const int64_t dim = cos.dimensions()[1];
  NVFP4_RETURN_IF_ERROR(require(dim % 16 == 0 && dim <= p->head_dim, "to rotate a multiple of 16 features"));
  NVFP4_RETURN_IF_ERROR(check_buffer("cos", cos, ffi::F32, {p->batch, dim}));
  p->cos = data<float>(cos), p->sin = data<float>(sin), p->rotary_dim = dim;
  return check_buffer("sin", sin, ffi::F32, {p->batch, dim});
}

// The results are the output, the partials and, if the call has k and v, the two caches.
ffi::Error run(cudaStream_t stream, int32_t ordinal, Buffer q, Buffer keys, Buffer values, Buffer positions,
               Buffer cos, Buffer sin, ffi::RemainingArgs rest, Result out, Result partials,
               ffi::RemainingRets caches, ffi::Dictionary attributes) {
  AttentionProblem p{};
  const ffi::DataType type = keys.element_type();
  const auto integer = [&](const char* name) { return find_integer(attributes, name).value_or(0); };
  NVFP4_RETURN_IF_ERROR(parse_cache(keys, values, &p));
  NVFP4_RETURN_IF_ERROR(parse_rotation(cos, sin, &p));
  NVFP4_RETURN_IF_ERROR(check_buffer("positions", positions, ffi::S32, {p.batch}));
  p.positions = data<int32_t>(positions);
  for (auto [name, field] : {std::pair{"scale", &p.scale}, std::pair{"norm_epsilon", &p.norm_epsilon},
                             std::pair{"gain_offset", &p.gain_offset}}) {
    const auto value = attributes.get<float>(name);
    NVFP4_RETURN_IF_ERROR(require(value.has_value(), "a scale, a norm_epsilon and a gain_offset"));
    *field = *value;
  }

  p.group = integer("group"), p.gated = integer("gated"), p.v.normalized = integer("normalize_v");
  NVFP4_RETURN_IF_ERROR(require(p.group > 0 && p.group <= kMaxGridSize, "a group of 1 to 65535 heads"));
  const int64_t heads = int64_t{p.kv_heads} * p.group;
  NVFP4_RETURN_IF_ERROR(parse_input("q", q, type, p, 0, heads << p.gated, &p.q));
  NVFP4_RETURN_IF_ERROR(check_buffer("the result", *out, type, {p.batch, heads * p.head_dim}));
  p.out = out->untyped_data();

  OptionalOperands optional(rest, attributes);
  NVFP4_RETURN_IF_ERROR(parse_gain("q_gain", &optional, type, p.head_dim, &p.q));
  if (const auto k = optional.take("k")) {
    const auto v = optional.take("v");
    const auto result_like = [&](size_t i, const Buffer& cache) {
      auto result = caches.get<Buffer>(i);
      const bool fits = result.has_value() && (*result)->size_bytes() == cache.size_bytes();
      return fits ? (*result)->untyped_data() : nullptr;
    };
    p.new_keys = result_like(0, keys), p.new_values = result_like(1, values);
    NVFP4_RETURN_IF_ERROR(
        require(v && p.new_keys && p.new_values, "v beside k, and results for both caches"));
    NVFP4_RETURN_IF_ERROR(parse_input("k", *k, type, p, integer("k_offset"), p.kv_heads, &p.k));
    NVFP4_RETURN_IF_ERROR(parse_input("v", *v, type, p, integer("v_offset"), p.kv_heads, &p.v));
    NVFP4_RETURN_IF_ERROR(parse_gain("k_gain", &optional, type, p.head_dim, &p.k));
  }
  NVFP4_RETURN_IF_ERROR(optional.check_all_taken());

  Device device;
  NVFP4_RETURN_IF_ERROR(describe_device(ordinal, &device));
  p.splits = integer("splits"), p.clustered = integer("clustered"), p.warps = integer("warps");
  NVFP4_RETURN_IF_ERROR(require(p.warps == 4 || p.warps == kMaxAttentionWarps, "4 or 8 warps"));
  NVFP4_RETURN_IF_ERROR(require(device.capability >= 80, "SM80 or later"));
  NVFP4_RETURN_IF_ERROR(require(p.splits > 0 && p.splits <= kMaxSplits, "1 to 1024 splits"));
  if (p.clustered) {
    NVFP4_RETURN_IF_ERROR(
        require(device.capability >= 90 && p.splits > 1 && kMaxAttentionCluster % p.splits == 0,
                "SM90 or later for a cluster, and 2, 4 or 8 splits in it"));
  } else if (p.splits > 1) {
    NVFP4_RETURN_IF_ERROR(check_buffer("partials", *partials, ffi::F32,
                                       {p.batch * heads, p.splits, attention_partial_floats(p.head_dim)}));
    p.partials = data<float>(*partials);
  }
  return cuda_status("attention", launch_attention(p, stream));
}

NVFP4_HANDLER(attention, run,
              bind_stream()
                  .Ctx<ffi::DeviceOrdinal>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .RemainingArgs()
                  .Ret<Buffer>()
                  .Ret<Buffer>()
                  .RemainingRets()
                  .Attrs(),
              load_attention);

}  // namespace
}  // namespace nvfp4
