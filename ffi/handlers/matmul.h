// The handler of every kernel that takes a MatmulProblem.
//
//   operands     x, codes, block_scales, scale_bits
//   optional     group_sizes, and the epilogue's
//   attributes   the fields of the tiling, which Python got from the planner
#pragma once

#include "handlers/buffers.h"
#include "kernels/common/problem.h"

// Makes "nvfp4_<name>" the handler of `launch`, a MatmulLaunch. The other arguments are NVFP4_HANDLER's
// loaders.
#define NVFP4_MATMUL_HANDLER(name, launch, ...) \
  NVFP4_HANDLER(name, ::nvfp4::run_matmul<launch>, ::nvfp4::bind_matmul(), __VA_ARGS__)

namespace nvfp4 {

using MatmulLaunch = ffi::Error (*)(const MatmulProblem&, const ffi::Dictionary& attributes, const Device&,
                                    cudaStream_t);

// Checks the buffers, and describes them. A weight of rank 3 is a stack, and an x of rank 3 is split.
ffi::Error parse_matmul(const Buffer& x, const Buffer& codes, const Buffer& block_scales,
                        const Buffer& scale_bits, OptionalOperands optional, const Buffer& y,
                        MatmulProblem* problem);

template <MatmulLaunch kLaunch>
ffi::Error run_matmul(cudaStream_t stream, int32_t ordinal, Buffer x, Buffer codes, Buffer block_scales,
                      Buffer scale_bits, ffi::RemainingArgs optional, Result y, ffi::Dictionary attributes) {
  MatmulProblem problem;
  NVFP4_RETURN_IF_ERROR(
      parse_matmul(x, codes, block_scales, scale_bits, {optional, attributes}, *y, &problem));
  Device device;
  NVFP4_RETURN_IF_ERROR(describe_device(ordinal, &device));
  return kLaunch(problem, attributes, device, stream);
}

inline auto bind_matmul() {
  return bind_stream()
      .Ctx<ffi::DeviceOrdinal>()
      .Arg<Buffer>()
      .Arg<Buffer>()
      .Arg<Buffer>()
      .Arg<Buffer>()
      .RemainingArgs()
      .Ret<Buffer>()
      .Attrs();
}

inline ProblemShape shape_of(const MatmulProblem& p) {
  return {p.m, p.n, p.k, p.groups, p.group_sizes != nullptr, p.x_type};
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
