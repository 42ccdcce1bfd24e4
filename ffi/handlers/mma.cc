#include "kernels/mma_sm80/mma.h"

#include "handlers/matmul.h"

namespace nvfp4 {
namespace {

ffi::Error run(const MatmulProblem& problem, const ffi::Dictionary& attributes, const Device& device,
               cudaStream_t stream) {
  MmaTiling tiling;
  NVFP4_RETURN_IF_ERROR(parse_tiling_for("mma", problem, attributes, device, &tiling));
  return cuda_status("mma", launch_mma(problem, tiling, stream));
}

NVFP4_MATMUL_HANDLER(mma, run, load_mma);

}  // namespace
}  // namespace nvfp4
