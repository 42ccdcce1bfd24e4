// The layout in which SM120's block-scaled MMA reads scales, and the two kernels that write it.
//
// A [rows, blocks] matrix of scales is cut into tiles of 128 x 4, which follow each other in row-major order.
// Within a tile, rows r, r + 32, r + 64 and r + 96 share 16 bytes. Padding must be zero: the GEMM multiplies
// it with zero codes, and a NaN there would reach every result.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/common/portable.h"

namespace nvfp4::sm120 {

constexpr int kTileRows = 128, kTileBlocks = 4;

__host__ __device__ constexpr int64_t padded_rows(int64_t rows) {
  return ceil_div(rows, kTileRows) * kTileRows;
}

__host__ __device__ constexpr int padded_blocks(int blocks) {
  return ceil_div(blocks, kTileBlocks) * kTileBlocks;
}

// Where scale (row, block) lies, in a matrix with `blocks` to the row.
__host__ __device__ constexpr int64_t swizzled_offset(int row, int block, int blocks) {
  const int64_t tile = int64_t{row / kTileRows} * (padded_blocks(blocks) / kTileBlocks) + block / kTileBlocks;
  return tile * kTileRows * kTileBlocks + row % 32 * 16 + row % kTileRows / 32 * 4 + block % kTileBlocks;
}

// Copies row-major `scales` [rows, blocks] into the layout. Both may lie at any address.
cudaError_t load_swizzle();
cudaError_t launch_swizzle(const uint8_t* scales, int rows, int blocks, uint8_t* swizzled,
                           cudaStream_t stream);

// Quantizes each row of x by absmax, with k % 16 == 0. The arrays may lie at any address.
struct QuantizeRowsProblem {
  int m, k;
  const void* x;  // [m, k]
  DType x_type;
  const float* given_scales;  // row r takes given_scales[r * given_stride]; if null, its own
  int given_stride;
  uint8_t* codes;  // [m, k / 2]
  uint8_t* swizzled;
  float* row_scales;  // [m]; NaN where the row is not finite or its given scale cannot be used
};

cudaError_t load_quantize_rows();
cudaError_t launch_quantize_rows(const QuantizeRowsProblem& problem, cudaStream_t stream);

}  // namespace nvfp4::sm120
