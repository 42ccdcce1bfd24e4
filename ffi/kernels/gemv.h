#pragma once

#include <cuda_runtime_api.h>

#include "kernels/problem.h"

namespace nvfp4 {

// How many rows of x a thread block may take.
constexpr bool is_gemv_row_tile(int rows) { return rows == 1 || rows == 2 || rows == 4 || rows == 8; }

// For any even k, and no groups. Every row tile gives the same bits.
cudaError_t launch_gemv(const MatmulProblem& problem, int row_tile, cudaStream_t stream);

}  // namespace nvfp4
