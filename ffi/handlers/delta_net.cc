// Gated DeltaNet's two calls. Each takes its caches as operands and as results, which must be aliases.
#include "kernels/delta_net_sm80/delta_net.h"

#include "handlers/buffers.h"
#include "handlers/handler.h"

namespace nvfp4 {
namespace {

constexpr int64_t kMaxHeads = 1 << 16, kMaxCount = 1 << 30;

ffi::Error check_alias(const char* name, const Buffer& operand, const Buffer& result) {
  if (operand.untyped_data() == result.untyped_data()) return ffi::Error::Success();
  return invalid_argument(std::string(name) + " is updated in place, so its result must alias it");
}

// The state is [batch, value_heads, key * value].
ffi::Error parse_state(const Buffer& state, const Buffer& result, int64_t key_heads, DeltaState* parsed) {
  NVFP4_RETURN_IF_ERROR(check_rank("state", state, 3));
  const int64_t batch = state.dimensions()[0], heads = state.dimensions()[1];
  if (batch > kMaxCount || heads > kMaxHeads || key_heads < 1 || heads % key_heads) {
    return invalid_argument("DeltaNet takes up to 65,536 value heads, a whole number for each key head");
  }
  NVFP4_RETURN_IF_ERROR(check_buffer("state", state, ffi::F32, {batch, heads, kDeltaDim * kDeltaDim}));
  *parsed = {int(batch), int(key_heads), int(heads), data<float>(state)};
  return check_alias("state", state, result);
}

ffi::Error step(cudaStream_t stream, Buffer state, Buffer inputs, Buffer x, Buffer projected, Buffer is_token,
                Buffer positions, Buffer a_weight, Buffer b_weight, Buffer conv_weight, Buffer a_log,
                Buffer dt_bias, Buffer norm_gain, Result new_state, Result new_inputs, Result y,
                int32_t key_heads, float norm_epsilon) {
  DeltaStepProblem p{};
  NVFP4_RETURN_IF_ERROR(parse_state(state, *new_state, key_heads, &p.state));
  NVFP4_RETURN_IF_ERROR(check_rank("x", x, 2));
  NVFP4_RETURN_IF_ERROR(check_rank("inputs", inputs, 3));
  const int64_t batch = p.state.batch, heads = p.state.value_heads, channels = p.state.channels();
  const int64_t hidden = x.dimensions()[1], taps = inputs.dimensions()[1], width = heads * kDeltaDim;
  if (hidden % 8 || hidden > kMaxCount || taps > kMaxCount) {
    return invalid_argument("DeltaNet's step takes x in multiples of 8, and sizes up to 2^30");
  }
  NVFP4_RETURN_IF_ERROR(check_float_buffer("x", x, {batch, hidden}, &p.type));
  const ffi::DataType type = x.element_type();
  NVFP4_RETURN_IF_ERROR(check_buffer("inputs", inputs, type, {batch, taps, channels}));
  NVFP4_RETURN_IF_ERROR(check_alias("inputs", inputs, *new_inputs));
  NVFP4_RETURN_IF_ERROR(check_buffer("projected", projected, type, {batch, channels + width}));
  NVFP4_RETURN_IF_ERROR(check_buffer("is_token", is_token, ffi::PRED, {batch}));
  NVFP4_RETURN_IF_ERROR(check_buffer("positions", positions, ffi::S32, {batch}));
  NVFP4_RETURN_IF_ERROR(check_buffer("a_weight", a_weight, type, {heads, hidden}));
  NVFP4_RETURN_IF_ERROR(check_buffer("b_weight", b_weight, type, {heads, hidden}));
  NVFP4_RETURN_IF_ERROR(check_buffer("conv_weight", conv_weight, type, {channels, 1, taps}));
  NVFP4_RETURN_IF_ERROR(check_buffer("a_log", a_log, ffi::F32, {heads}));
  NVFP4_RETURN_IF_ERROR(check_buffer("dt_bias", dt_bias, ffi::F32, {heads}));
  NVFP4_RETURN_IF_ERROR(check_buffer("norm_gain", norm_gain, type, {kDeltaDim}));
  NVFP4_RETURN_IF_ERROR(check_buffer("the result", *y, type, {batch, width}));
  p.hidden = hidden, p.taps = taps, p.norm_epsilon = norm_epsilon;
  p.x = x.untyped_data(), p.projected = projected.untyped_data();
  p.is_token = data<uint8_t>(is_token), p.positions = data<int32_t>(positions);
  p.a_weight = a_weight.untyped_data(), p.b_weight = b_weight.untyped_data();
  p.conv_weight = conv_weight.untyped_data(), p.norm_gain = norm_gain.untyped_data();
  p.a_log = data<float>(a_log), p.dt_bias = data<float>(dt_bias);
  p.inputs = inputs.untyped_data(), p.y = y->untyped_data();
  return cuda_status("delta_step", launch_delta_step(p, stream));
}

// Here the heads of q, k, v and y are part of their last axis.
ffi::Error scan(cudaStream_t stream, Buffer state, Buffer q, Buffer k, Buffer v, Buffer log_decay,
                Buffer beta, Result new_state, Result y, Result summaries) {
  NVFP4_RETURN_IF_ERROR(check_rank("q", q, 3));
  const int64_t length = q.dimensions()[1], key_heads = q.dimensions()[2] / kDeltaDim;
  DeltaScanProblem p{};
  NVFP4_RETURN_IF_ERROR(parse_state(state, *new_state, key_heads, &p.state));
  if (length > kMaxCount) return invalid_argument("DeltaNet's scan takes up to 2^30 tokens");
  const Dimensions tokens = {p.state.batch, length};
  const int64_t heads = p.state.value_heads;
  NVFP4_RETURN_IF_ERROR(check_buffer("q", q, ffi::F32, tokens.with_axis(key_heads * kDeltaDim)));
  NVFP4_RETURN_IF_ERROR(check_buffer("k", k, ffi::F32, tokens.with_axis(key_heads * kDeltaDim)));
  NVFP4_RETURN_IF_ERROR(check_buffer("v", v, ffi::F32, tokens.with_axis(heads * kDeltaDim)));
  NVFP4_RETURN_IF_ERROR(check_buffer("log_decay", log_decay, ffi::F32, tokens.with_axis(heads)));
  NVFP4_RETURN_IF_ERROR(check_buffer("beta", beta, ffi::F32, tokens.with_axis(heads)));
  NVFP4_RETURN_IF_ERROR(check_buffer("the result", *y, ffi::F32, tokens.with_axis(heads * kDeltaDim)));
  p.length = length;
  NVFP4_RETURN_IF_ERROR(check_buffer("summaries", *summaries, ffi::F32,
                                     {p.state.batch, p.chunks(), heads * kDeltaSummaryFloats}));
  p.summaries = data<float>(*summaries);
  p.q = data<float>(q), p.k = data<float>(k), p.v = data<float>(v), p.y = data<float>(*y);
  p.log_decay = data<float>(log_decay), p.beta = data<float>(beta);
  return cuda_status("delta_scan", launch_delta_scan(p, stream));
}

NVFP4_HANDLER(delta_step, step,
              bind_stream()
                  .Arg<Buffer>()  // state
                  .Arg<Buffer>()  // inputs
                  .Arg<Buffer>()  // x
                  .Arg<Buffer>()  // projected
                  .Arg<Buffer>()  // is_token
                  .Arg<Buffer>()  // positions
                  .Arg<Buffer>()  // a_weight
                  .Arg<Buffer>()  // b_weight
                  .Arg<Buffer>()  // conv_weight
                  .Arg<Buffer>()  // a_log
                  .Arg<Buffer>()  // dt_bias
                  .Arg<Buffer>()  // norm_gain
                  .Ret<Buffer>()
                  .Ret<Buffer>()
                  .Ret<Buffer>()
                  .Attr<int32_t>("key_heads")
                  .Attr<float>("norm_epsilon"),
              load_delta_step);
NVFP4_HANDLER(delta_scan, scan,
              bind_stream()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Ret<Buffer>()
                  .Ret<Buffer>()
                  .Ret<Buffer>(),
              load_delta_summaries, load_delta_scan);

}  // namespace
}  // namespace nvfp4
