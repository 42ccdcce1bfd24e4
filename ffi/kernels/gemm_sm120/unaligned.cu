// The SM120 product for operands that TMA cannot address. It runs on CUDA cores.
//
// A thread block owns a 16 x 16 tile of y, and a thread one element. For each scale block along K, the
// threads decode the tile's rows of x and of w into shared memory, one value of each per thread.
#include "kernels/codec/block.h"
#include "kernels/common/launch.cuh"
#include "kernels/gemm_sm120/gemm.h"
#include "kernels/gemm_sm120/swizzle.h"

namespace nvfp4::sm120 {
namespace {

constexpr int kTile = codec::kBlockSize;

// Value i of a row's scale block: code x block scale, which is exact.
__device__ float decode(const PackedMatrix& matrix, int row, int block, int blocks, int i) {
  const uint32_t byte = matrix.codes[(int64_t{row} * blocks + block) * (kTile / 2) + i / 2];
  return codec::decode_value(byte, i % 2) *
         codec::decode_scale(matrix.swizzled[swizzled_offset(row, block, blocks)]);
}

__global__ void __launch_bounds__(kTile* kTile) unaligned_gemm(const GemmProblem p, uint32_t n_tiles) {
  __shared__ float x[kTile][kTile + 1], w[kTile][kTile + 1];  // The padding avoids bank conflicts.
  const int m_begin = blockIdx.x / n_tiles * kTile, n_begin = blockIdx.x % n_tiles * kTile,
            blocks = p.k / kTile;
  const int row = threadIdx.y, column = threadIdx.x, m = m_begin + row, n = n_begin + column;

  float accumulator = 0;
  for (int block = 0; block < blocks; ++block) {
    x[row][column] = decode(p.x, min(m, p.m - 1), block, blocks, column);
    w[row][column] = decode(p.w, min(n_begin + row, p.n - 1), block, blocks, column);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kTile; ++i) accumulator = fmaf(x[row][i], w[column][i], accumulator);
    __syncthreads();
  }
  if (m >= p.m || n >= p.n) return;
  constexpr bool kAligned = false;
  const ColumnOperands operands = ColumnLoad<kAligned>(p.epilogue, n, true).get(p.epilogue);
  const float result = operands.apply(accumulator * load_global<float, kAligned>(p.x_scales + m));
  store_results<kAligned>(p.epilogue, int64_t{m} * p.n + n, 0, 1, result, 0);
}

}  // namespace

cudaError_t load_unaligned_gemm() { return load_listed_kernels(); }

cudaError_t launch_unaligned_gemm(const GemmProblem& p, cudaStream_t stream) {
  const uint32_t n_tiles = ceil_div(p.n, kTile);
  return launch_1d(preloaded<unaligned_gemm>(), int64_t{ceil_div(p.m, kTile)} * n_tiles, dim3(kTile, kTile),
                   stream, p, n_tiles);
}

}  // namespace nvfp4::sm120
