// The product of 16-bit activations with an FP8 weight.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>

#include "kernels/common/problem.h"

namespace nvfp4 {

constexpr int kW8A16StepK = 16;    // K is a multiple of this.
constexpr int kW8A16ChunkK = 128;  // A row of the weight has one scale, or one for each chunk of this much K.

// y = x * (values * scales)^T + residual. Every array is row-major, and may start at any byte.
struct W8A16Problem {
  MatmulProblem product;  // Its sizes, groups, x and y. x and y are both bfloat16 or both float16.
  const uint8_t* values;  // [groups, n, k], E4M3 with no NaN
  const float* scales;    // [groups, n, scale_columns]
  int scale_columns;
  const void* residual;  // As y, or null. Groups take none.
};

// Each group that has rows may add a tile.
inline unsigned most_m_tiles(const MatmulProblem& p, int tile_m) {
  return std::min(ceil_div(p.m, tile_m) + p.groups, p.m);
}

// The kernel for few rows. It makes no use of its clusters.
cudaError_t launch_w8a16(const W8A16Problem& problem, cudaStream_t stream, int cluster_blocks = 1);
cudaError_t load_w8a16();

}  // namespace nvfp4
