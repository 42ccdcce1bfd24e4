#include "kernels/wgmma_sm90/wgmma.h"

#include "handlers/matmul.h"
#include "kernels/mma_sm80/mma.h"

namespace nvfp4 {
namespace {

ffi::Error run(const MatmulProblem& problem, const ffi::Dictionary& attributes, const Device& device,
               cudaStream_t stream) {
  // The MMA reads x from shared memory as TMA leaves it, so the kernel cannot split float32 itself.
  if (problem.x_type == DType::kF32 && !problem.x_is_split)
    return cannot_run("wgmma", "float32 x must be split");
  WgmmaTiling tiling;
  NVFP4_RETURN_IF_ERROR(parse_tiling_for("wgmma", problem, attributes, device, &tiling));
  if (wgmma_can_address(problem)) return cuda_status("wgmma", launch_wgmma(problem, tiling, stream));

  // Addresses are known only now. mma takes any, and every shape that wgmma does.
  const MmaTiling fallback = candidates<MmaTiling>(shape_of(problem), device).front().tiling;
  return cuda_status("mma", launch_mma(problem, fallback, stream));
}

NVFP4_MATMUL_HANDLER(wgmma, run, load_wgmma, load_mma);

}  // namespace
}  // namespace nvfp4
