#include "kernels/gemv.h"

#include "handlers/common.h"

namespace nvfp4 {
namespace {

ffi::Error run(cudaStream_t stream, Buffer x, Buffer codes, Buffer block_scales, Buffer scale_bits,
               ffi::RemainingArgs bias, Result y, int32_t row_tile) {
  MatmulProblem problem;
  NVFP4_RETURN_IF_ERROR(parse_matmul(x, codes, block_scales, scale_bits, bias, *y, &problem));
  if (!is_gemv_row_tile(row_tile)) {
    return ffi::Error::InvalidArgument("jax_nvfp4: row_tile is " + std::to_string(row_tile) +
                                       " but must be 1, 2, 4 or 8");
  }
  return cuda_status("gemv", launch_gemv(problem, row_tile, stream));
}

NVFP4_HANDLER(gemv, run,
              bind_stream()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .RemainingArgs()
                  .Ret<Buffer>()
                  .Attr<int32_t>("row_tile"));

}  // namespace
}  // namespace nvfp4
