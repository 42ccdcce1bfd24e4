// The handler of every kernel that takes a MatmulProblem.
//
//   operands     x, codes, block_scales, row_scales
//   optional     bias, group_sizes, norm_gain, residual, gather, combine_positions, combine_weights,
//                and further weights: codes_1, block_scales_1, row_scales_1, bias_1, and the same with _2
//   attributes   the fields of the tiling, which Python got from the planner; norm_epsilon; norm_offset;
//                activation
//   results      one for each weight, or one if gated. A combined sum is followed by float32 scratch [M, N].
#pragma once

#include "handlers/handler.h"
#include "handlers/problem.h"

// Makes "nvfp4_<name>" the handler of `launch`, a MatmulLaunch, which gets no call with a form outside
// `forms`. The other arguments are NVFP4_HANDLER's loaders.
#define NVFP4_FUSED_MATMUL_HANDLER(name, launch, forms, ...) \
  NVFP4_HANDLER(name, (::nvfp4::run_matmul<launch, forms>), ::nvfp4::bind_matmul(), __VA_ARGS__)

// The same for a kernel that fuses nothing.
#define NVFP4_MATMUL_HANDLER(name, launch, ...) NVFP4_FUSED_MATMUL_HANDLER(name, launch, 0, __VA_ARGS__)

namespace nvfp4 {

using MatmulLaunch = ffi::Error (*)(const MatmulProblem&, const ffi::Dictionary& attributes, const Device&,
                                    cudaStream_t);

template <MatmulLaunch kLaunch, Forms kFusable>
ffi::Error run_matmul(cudaStream_t stream, int32_t ordinal, Buffer x, Buffer codes, Buffer block_scales,
                      Buffer scale_bits, ffi::RemainingArgs optional, ffi::RemainingRets results,
                      ffi::Dictionary attributes) {
  MatmulProblem problem;
  NVFP4_RETURN_IF_ERROR(parse_matmul(x, codes, block_scales, scale_bits, {optional, attributes}, results,
                                     attributes, kFusable, &problem));
  Device device;
  NVFP4_RETURN_IF_ERROR(describe_device(ordinal, &device));
  return kLaunch(problem, attributes, device, stream);
}

inline auto bind_matmul_operands() {
  return bind_stream()
      .Ctx<ffi::DeviceOrdinal>()
      .Arg<Buffer>()
      .Arg<Buffer>()
      .Arg<Buffer>()
      .Arg<Buffer>()
      .RemainingArgs();
}

inline auto bind_matmul() { return bind_matmul_operands().RemainingRets().Attrs(); }

inline ProblemShape shape_of(const MatmulProblem& p) {
  const Fusion& f = p.fusion;
  ProblemShape shape = {p.m, 0, p.k, p.groups, p.group_sizes != nullptr, p.x_type, f.forms};
  shape.combined_tokens = f.combine.tokens, shape.combined_terms = f.combine.terms;
  for (int i = 0; i < f.weight_count; ++i) {
    shape.n += f.weights[i].n;
    if (f.forms & kSeveralResults) shape.result_n[i] = f.weights[i].n;
  }
  return shape;
}

inline ffi::Error cannot_run(const char* kernel, const std::string& cause) {
  return invalid_argument(kernel + (" cannot run this call: " + cause));
}

// Reads the call's tiling, and checks that it can run this problem here.
template <class Tiling>
ffi::Error parse_tiling_for(const char* kernel, const MatmulProblem& problem,
                            const ffi::Dictionary& attributes, const Device& device, Tiling* tiling) {
  NVFP4_RETURN_IF_ERROR(parse_tiling(attributes, tiling));
  const std::string cause = obstacle(shape_of(problem), *tiling, device);
  return cause.empty() ? ffi::Error::Success() : cannot_run(kernel, cause);
}

}  // namespace nvfp4
