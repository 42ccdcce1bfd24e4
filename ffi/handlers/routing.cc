#include "kernels/routing_sm80/routing.h"

#include "handlers/buffers.h"
#include "handlers/handler.h"

namespace nvfp4 {
namespace {

ffi::Error run_router(cudaStream_t stream, Buffer x, Buffer scale, Buffer weight, Result normalized,
                      Result logits, float epsilon, float multiplier, float offset) {
  NVFP4_RETURN_IF_ERROR(check_rank("x", x, 2));
  NVFP4_RETURN_IF_ERROR(check_rank("weight", weight, 2));
  const int64_t tokens = x.dimensions()[0], k = x.dimensions()[1], experts = weight.dimensions()[0];
  RouterProblem p{};
  NVFP4_RETURN_IF_ERROR(check_k(k));
  NVFP4_RETURN_IF_ERROR(check_float_buffer("x", x, {tokens, k}, &p.type));
  if (p.type == DType::kF32 || k % p.kStepK || tokens > p.kMaxTokens || experts > kMaxK) {
    return invalid_argument("the router takes a 16-bit x of at most 65,535 rows, with K a multiple of 8");
  }
  NVFP4_RETURN_IF_ERROR(check_buffer("scale", scale, x.element_type(), {k}));
  NVFP4_RETURN_IF_ERROR(check_buffer("weight", weight, x.element_type(), {experts, k}));
  NVFP4_RETURN_IF_ERROR(check_buffer("normalized", *normalized, x.element_type(), {tokens, k}));
  NVFP4_RETURN_IF_ERROR(check_buffer("logits", *logits, ffi::F32, {tokens, experts}));
  p.tokens = tokens, p.experts = experts, p.k = k;
  p.x = x.untyped_data(), p.scale = scale.untyped_data(), p.weight = weight.untyped_data();
  p.epsilon = epsilon, p.multiplier = multiplier, p.offset = offset;
  p.normalized = normalized->untyped_data(), p.logits = data<float>(*logits);
  return cuda_status("router", launch_router(p, stream));
}

ffi::Error run_route(cudaStream_t stream, Buffer logits, Result weights, Result chosen, Result positions,
                     Result gather, Result group_sizes, bool normalize) {
  NVFP4_RETURN_IF_ERROR(check_rank("logits", logits, 2));
  NVFP4_RETURN_IF_ERROR(check_rank("weights", *weights, 2));
  const int64_t tokens = logits.dimensions()[0], experts = logits.dimensions()[1];
  const int64_t top_k = weights->dimensions()[1];
  RouteProblem p{};
  if (experts > p.kMaxExperts || top_k > p.kMaxTopK || top_k > experts || tokens > p.kMaxChoices / top_k) {
    return invalid_argument("route takes at most 512 experts, 32 of them for a token, and 2^30 choices");
  }
  NVFP4_RETURN_IF_ERROR(check_buffer("logits", logits, ffi::F32, {tokens, experts}));
  NVFP4_RETURN_IF_ERROR(check_buffer("weights", *weights, ffi::F32, {tokens, top_k}));
  NVFP4_RETURN_IF_ERROR(check_buffer("chosen", *chosen, ffi::S32, {tokens, top_k}));
  NVFP4_RETURN_IF_ERROR(check_buffer("positions", *positions, ffi::S32, {tokens, top_k}));
  NVFP4_RETURN_IF_ERROR(check_buffer("gather", *gather, ffi::S32, {tokens * top_k}));
  NVFP4_RETURN_IF_ERROR(check_buffer("group_sizes", *group_sizes, ffi::S32, {experts}));
  p.tokens = tokens, p.experts = experts, p.top_k = top_k, p.normalize = normalize;
  p.logits = data<float>(logits), p.weights = data<float>(*weights), p.chosen = data<int32_t>(*chosen);
  p.positions = data<int32_t>(*positions), p.gather = data<int32_t>(*gather);
  p.group_sizes = data<int32_t>(*group_sizes);
  return cuda_status("route", launch_route(p, stream));
}

NVFP4_HANDLER(router, run_router,
              bind_stream()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Ret<Buffer>()
                  .Ret<Buffer>()
                  .Attr<float>("epsilon")
                  .Attr<float>("multiplier")
                  .Attr<float>("offset"),
              load_router);

NVFP4_HANDLER(route, run_route,
              bind_stream()
                  .Arg<Buffer>()
                  .Ret<Buffer>()
                  .Ret<Buffer>()
                  .Ret<Buffer>()
                  .Ret<Buffer>()
                  .Ret<Buffer>()
                  .Attr<bool>("normalize"),
              load_route);

}  // namespace
}  // namespace nvfp4
