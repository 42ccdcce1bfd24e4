// wgmma reads x from shared memory as it lies. So float32 x comes as its two bfloat16 terms, [m, 2, k].
#include "handlers/tensor_core.h"
#include "kernels/tensor_core.h"

namespace nvfp4 {
namespace {

ffi::Error dense(cudaStream_t stream, int32_t device, Buffer x, Buffer codes, Buffer block_scales,
                 Buffer scale_bits, ffi::RemainingArgs bias, Result y, TilingFields tiling) {
  MatmulProblem problem;
  NVFP4_RETURN_IF_ERROR(
      parse_matmul(x, codes, block_scales, scale_bits, bias, *y, &problem, Float32::kAsTerms));
  return launch_checked("wgmma", launch_wgmma, problem, tiling, device, stream);
}

ffi::Error ragged(cudaStream_t stream, int32_t device, Buffer x, Buffer codes, Buffer block_scales,
                  Buffer scale_bits, Buffer group_sizes, Result y, TilingFields tiling) {
  MatmulProblem problem;
  NVFP4_RETURN_IF_ERROR(
      parse_ragged_dot(x, codes, block_scales, scale_bits, group_sizes, *y, &problem, Float32::kAsTerms));
  return launch_checked("wgmma", launch_wgmma, problem, tiling, device, stream);
}

NVFP4_HANDLER(wgmma, dense, bind_product().RemainingArgs().Ret<Buffer>().Attr<TilingFields>("tiling"));
NVFP4_HANDLER(ragged_wgmma, ragged, bind_product().Arg<Buffer>().Ret<Buffer>().Attr<TilingFields>("tiling"));

}  // namespace
}  // namespace nvfp4
