#include "kernels/gemv_sm75/gemv.h"

#include "handlers/matmul.h"

namespace nvfp4 {
namespace {

ffi::Error run(const MatmulProblem& problem, const ffi::Dictionary& attributes, const Device& device,
               cudaStream_t stream) {
  if (problem.x_is_split) return cannot_run("gemv", "it takes float32 x whole");
  GemvTiling tiling;
  NVFP4_RETURN_IF_ERROR(parse_tiling_for("gemv", problem, attributes, device, &tiling));
  return cuda_status("gemv", launch_gemv(problem, tiling, stream));
}

NVFP4_MATMUL_HANDLER(gemv, run, load_gemv);

}  // namespace
}  // namespace nvfp4
