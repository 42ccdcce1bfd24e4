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
  //
  // They can also change from one run of a CUDA graph to the next. Updating a graph's node replaces its
  // kernel and grid, but silently keeps its cluster size. So mma must run in clusters of wgmma's size.
  for (const auto& [fallback, microseconds] : candidates<MmaTiling>(shape_of(problem), device)) {
    if (fallback.split_k > 1 || fallback.terms) continue;
    return cuda_status("mma", launch_mma_in_clusters(problem, fallback, tiling.split_k, stream));
  }
  return cannot_run("wgmma", "its operands are not aligned, and no tiling of mma fits");
}

NVFP4_MATMUL_HANDLER(wgmma, run, load_wgmma, load_mma);

}  // namespace
}  // namespace nvfp4
