// The weighted sum of experts' rows, as a launch of its own after the product.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/problem.h"

namespace nvfp4 {

cudaError_t load_combine();

// Sums the rows that the product left in its y. Launches nothing unless the problem has kCombine.
cudaError_t launch_combine(const MatmulProblem& problem, cudaStream_t stream);

}  // namespace nvfp4
