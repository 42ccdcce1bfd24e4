#include "kernels/mma_sm80/mma.h"

#include "handlers/matmul.h"
#include "kernels/mma_sm80/combine.h"

namespace nvfp4 {
namespace {

ffi::Error run(const MatmulProblem& problem, const ffi::Dictionary& attributes, const Device& device,
               cudaStream_t stream) {
  MmaTiling tiling;
  NVFP4_RETURN_IF_ERROR(parse_tiling_for("mma", problem, attributes, device, &tiling));
  if (tiling.terms) return cuda_status("mma", launch_mma_row(problem, tiling, stream));
  NVFP4_RETURN_IF_ERROR(cuda_status("mma", launch_mma(problem, tiling, stream)));
  return cuda_status("the weighted sum", launch_combine(problem, device.capability, stream));
}

NVFP4_FUSED_MATMUL_HANDLER(mma, run, kEveryForm, load_mma, load_mma_row, load_combine);

}  // namespace
}  // namespace nvfp4
