// Chooses the form of the mma kernel for single rows, and launches it. row.cuh has the kernel.
#include "kernels/mma_sm80/row.cuh"

namespace nvfp4 {
namespace mma {
namespace {

template <class X, bool kAligned>
auto kernel_for(const MatmulProblem& problem) {
  if (problem.fusion.forms & kCombine) return preloaded<nvfp4_mma_row<X, Row::kCombined, kAligned>>();
  return problem.groups ? preloaded<nvfp4_mma_row<X, Row::kGrouped, kAligned>>()
                        : preloaded<nvfp4_mma_row<X, Row::kDense, kAligned>>();
}

template <class X>
auto kernel_for(const MatmulProblem& problem) {
  return has_aligned_operands(problem) ? kernel_for<X, true>(problem) : kernel_for<X, false>(problem);
}

}  // namespace
}  // namespace mma

cudaError_t load_mma_row() { return load_listed_kernels(); }

cudaError_t launch_mma_row(const MatmulProblem& problem, const MmaTiling& tiling, cudaStream_t stream) {
  using namespace mma;
  const bool combined = problem.fusion.forms & kCombine;
  if (combined && problem.epilogue.bias.data) return cudaErrorNotSupported;
  return launch(
      problem.x_type == DType::kF16 ? kernel_for<__half>(problem) : kernel_for<__nv_bfloat16>(problem),
      row_launch_shape(combined ? problem.fusion.combine.tokens : problem.m, tiling), stream,
      RowParameters(problem, tiling));
}

}  // namespace nvfp4
