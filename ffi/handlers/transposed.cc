// The handler of the transposed product.
//
//   operands     dy, codes, block_scales, row_scales
//   optional     group_sizes
//   attributes   the fields of the tiling
#include "kernels/transposed_sm90/transposed.h"

#include "handlers/matmul.h"

namespace nvfp4 {
namespace {

ffi::Error run(cudaStream_t stream, int32_t ordinal, Buffer dy, Buffer codes, Buffer block_scales,
               Buffer scale_bits, ffi::RemainingArgs optional, Result dx, ffi::Dictionary attributes) {
  MatmulProblem p;
  NVFP4_RETURN_IF_ERROR(
      parse_transposed(dy, codes, block_scales, scale_bits, {optional, attributes}, *dx, &p));
  if (p.x_type != DType::kBF16 || p.epilogue.y_type == DType::kF16) {
    return cannot_run("transposed", "dy must be bfloat16, and the result bfloat16 or float32");
  }
  Device device;
  NVFP4_RETURN_IF_ERROR(describe_device(ordinal, &device));
  TransposedTiling tiling;
  NVFP4_RETURN_IF_ERROR(parse_tiling(attributes, &tiling));
  const ProblemShape shape = {p.m, p.n, p.k, p.groups, p.group_sizes != nullptr, DType::kBF16};
  if (auto cause = obstacle(shape, tiling, device); !cause.empty()) return cannot_run("transposed", cause);
  const TransposedProblem problem = {p.m,
                                     p.n,
                                     p.k,
                                     p.x,
                                     p.codes,
                                     p.block_scales,
                                     p.epilogue.row_scales,
                                     p.epilogue.y,
                                     p.epilogue.y_type,
                                     p.group_sizes,
                                     p.groups};
  return cuda_status("transposed", launch_transposed(problem, tiling, stream));
}

NVFP4_HANDLER(transposed, run,
              bind_stream()
                  .Ctx<ffi::DeviceOrdinal>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .RemainingArgs()
                  .Ret<Buffer>()
                  .Attrs(),
              load_transposed);

}  // namespace
}  // namespace nvfp4
