#include "handlers/tensor_core.h"
#include "kernels/tensor_core.h"

namespace nvfp4 {
namespace {

ffi::Error dense(cudaStream_t stream, int32_t device, Buffer x, Buffer codes, Buffer block_scales,
                 Buffer scale_bits, ffi::RemainingArgs bias, Result y, TilingFields tiling) {
  MatmulProblem problem;
  NVFP4_RETURN_IF_ERROR(parse_matmul(x, codes, block_scales, scale_bits, bias, *y, &problem));
  return launch_checked("mma", launch_mma, problem, tiling, device, stream);
}

ffi::Error ragged(cudaStream_t stream, int32_t device, Buffer x, Buffer codes, Buffer block_scales,
                  Buffer scale_bits, Buffer group_sizes, Result y, TilingFields tiling) {
  MatmulProblem problem;
  NVFP4_RETURN_IF_ERROR(parse_ragged_dot(x, codes, block_scales, scale_bits, group_sizes, *y, &problem));
  return launch_checked("mma", launch_mma, problem, tiling, device, stream);
}

NVFP4_HANDLER(mma, dense, bind_product().RemainingArgs().Ret<Buffer>().Attr<TilingFields>("tiling"));
NVFP4_HANDLER(ragged_mma, ragged, bind_product().Arg<Buffer>().Ret<Buffer>().Attr<TilingFields>("tiling"));

}  // namespace
}  // namespace nvfp4
