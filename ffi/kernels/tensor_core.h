// The tensor-core kernels, dense and grouped. The tiling must be one that plan.h accepts for the problem.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/problem.h"
#include "kernels/tiling.h"

namespace nvfp4 {

cudaError_t launch_mma(const MatmulProblem& problem, const MmaTiling& tiling, cudaStream_t stream);

// Where x_type is float32, `x` holds bfloat16 [m, 2, k]: each row as a high term and a remainder.
cudaError_t launch_wgmma(const MatmulProblem& problem, const WgmmaTiling& tiling, cudaStream_t stream);

}  // namespace nvfp4
