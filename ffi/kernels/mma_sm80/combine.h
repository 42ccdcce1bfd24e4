// The weighted sum of experts' rows, as a launch of its own after the product.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/problem.h"

namespace nvfp4 {

cudaError_t load_combine();

// Sums the rows that the product left in its y. Launches nothing unless the problem has kCombine.
// `capability` is that of the code that the GPU runs, such as 90.
cudaError_t launch_combine(const MatmulProblem& problem, int capability, cudaStream_t stream);

}  // namespace nvfp4
