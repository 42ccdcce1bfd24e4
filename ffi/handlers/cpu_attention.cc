#include "handlers/cpu_attention.h"

#include <algorithm>
#include <cstring>

namespace nvfp4 {
namespace {

ffi::Error check_like_keys(const char* name, const Buffer& buffer, const Buffer& keys) {
  const auto shape = buffer.dimensions(), needed = keys.dimensions();
  if (buffer.element_type() == keys.element_type() &&
      std::equal(shape.begin(), shape.end(), needed.begin(), needed.end())) {
    return ffi::Error::Success();
  }
  return invalid_argument(std::string(name) + " must have the shape and the type of keys");
}

// Describes `count` heads that start at `offset` in each row of `buffer`, which may hold other inputs too.
ffi::Error parse_heads(const char* name, const Buffer& buffer, int64_t offset, int64_t count,
                       const std::optional<Buffer>& gain, const Buffer& keys, cpu::Heads* heads) {
  const int64_t batch = keys.dimensions().front(), head_dim = keys.dimensions().back();
  NVFP4_RETURN_IF_ERROR(check_rank(name, buffer, 2));
  *heads = {buffer.untyped_data(), offset, buffer.dimensions()[1], gain ? gain->untyped_data() : nullptr,
            gain.has_value()};
  NVFP4_RETURN_IF_ERROR(check_buffer(name, buffer, keys.element_type(), {batch, heads->stride}));
  if (offset < 0 || offset + count * head_dim > heads->stride)
    return invalid_argument(std::string("a row of ") + name + " must hold its heads");
  return gain ? check_buffer("a gain", *gain, keys.element_type(), {head_dim}) : ffi::Error::Success();
}

// Makes result `index` the cache. XLA passes one buffer for both, unless a hand-made call has no alias.
ffi::Error take_cache(ffi::RemainingRets caches, size_t index, const Buffer& keys, void** cache) {
  auto result = caches.get<Buffer>(index);
  if (result.has_error()) return invalid_argument("a call with k and v must have both caches as results");
  NVFP4_RETURN_IF_ERROR(check_like_keys("a new cache", **result, keys));
  if ((*result)->untyped_data() != *cache) memcpy((*result)->untyped_data(), *cache, keys.size_bytes());
  *cache = (*result)->untyped_data();
  return ffi::Error::Success();
}

}  // namespace

ffi::Error parse_cpu_attention(const Buffer& q, const Buffer& keys, const Buffer& values,
                               const Buffer& positions, const Buffer& cos, const Buffer& sin,
                               OptionalOperands optional, const Buffer& out, ffi::RemainingRets caches,
                               const ffi::Dictionary& attributes, cpu::AttentionProblem* problem) {
  cpu::AttentionProblem& p = *problem = {};
  const auto integer = [&](const char* name) { return find_integer(attributes, name).value_or(0); };
  const auto scale = find_attribute<float>(attributes, "scale");
  if (!scale || integer("group") < 1) return invalid_argument("attention needs a scale and a group");
  p.scale = *scale, p.group = integer("group"), p.gated = integer("gated");
  p.norm_epsilon = find_attribute<float>(attributes, "norm_epsilon").value_or(0);
  p.gain_offset = find_attribute<float>(attributes, "gain_offset").value_or(0);

  NVFP4_RETURN_IF_ERROR(check_rank("keys", keys, 4));
  NVFP4_RETURN_IF_ERROR(check_like_keys("values", values, keys));
  const auto shape = keys.dimensions();
  p.batch = shape[0], p.capacity = shape[1], p.kv_heads = shape[2], p.head_dim = shape[3];
  if (p.kv_heads * p.head_dim > kMaxK) return invalid_argument("an entry must have at most 2^30 features");
  p.keys = keys.untyped_data(), p.values = values.untyped_data();
  NVFP4_RETURN_IF_ERROR(check_buffer("positions", positions, ffi::S32, {p.batch}));
  p.positions = positions.untyped_data();

  NVFP4_RETURN_IF_ERROR(check_rank("cos", cos, 2));
  p.cos = cos.untyped_data(), p.sin = sin.untyped_data(), p.rotary_dim = cos.dimensions()[1];
  if (p.rotary_dim % 2 || p.rotary_dim > p.head_dim)
    return invalid_argument("RoPE must turn pairs of a head");
  NVFP4_RETURN_IF_ERROR(check_buffer("cos", cos, ffi::F32, {p.batch, p.rotary_dim}));
  NVFP4_RETURN_IF_ERROR(check_buffer("sin", sin, ffi::F32, {p.batch, p.rotary_dim}));

  const int64_t heads = p.kv_heads * p.group;
  NVFP4_RETURN_IF_ERROR(parse_heads("q", q, 0, heads << p.gated, optional.take("q_gain"), keys, &p.q));
  NVFP4_RETURN_IF_ERROR(check_float_buffer("q", q, {p.batch, p.q.stride}, &p.type));
  NVFP4_RETURN_IF_ERROR(check_buffer("the result", out, keys.element_type(), {p.batch, heads * p.head_dim}));
  p.out = out.untyped_data();

  if (const auto k = optional.take("k")) {
    const auto v = optional.take("v");
    if (!v) return invalid_argument("attention needs v beside k");
    NVFP4_RETURN_IF_ERROR(
        parse_heads("k", *k, integer("k_offset"), p.kv_heads, optional.take("k_gain"), keys, &p.k));
    NVFP4_RETURN_IF_ERROR(parse_heads("v", *v, integer("v_offset"), p.kv_heads, std::nullopt, keys, &p.v));
    p.v.normalized = integer("normalize_v");
    NVFP4_RETURN_IF_ERROR(take_cache(caches, 0, keys, &p.keys));
    NVFP4_RETURN_IF_ERROR(take_cache(caches, 1, keys, &p.values));
  }
  return optional.check_all_taken();
}

}  // namespace nvfp4
