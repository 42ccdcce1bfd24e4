// y = x * dequantize(w)^T + bias on CUDA cores: for SM75, and for every even K that tensor cores cannot take.
//
//   a thread block   kRows rows of x times kColumns rows of w, over all of K
//   a thread         of those, scale blocks t, t + threads, t + 2 threads, ...
//
// A thread adds its products in order of k, then lanes are added in a butterfly, then warps in order. The
// number of threads depends on K alone, so an output's bits depend neither on the row tile nor on M or N.
//
// Decoding a weight takes four instructions and is shared by the tile's rows of x. Converting a value of x
// takes one and is shared by the kColumns rows of w: more would leave narrow matrices too few thread blocks.
#include <algorithm>

#include "kernels/elements.cuh"
#include "kernels/gemv.h"

namespace nvfp4 {
namespace {

using namespace codec;
using namespace elements;

constexpr int kColumns = 4;
constexpr int kMaxWarps = 4;
constexpr int kHalfBlock = kBlockSize / 2;

// Decoded codes are 2^-126 too small. The block scale can take 2^118 of that without overflowing (448 < 2^9),
// which leaves exact, normal products. The epilogue applies the rest.
constexpr float kIntoScale = 0x1p118f;
constexpr float kIntoSum = 0x1p8f;

// kWhole says that K is a multiple of the block size, which also aligns every block.
template <typename T, int kRows, bool kWhole>
__global__ void __launch_bounds__(kMaxWarps * 32, 1) gemv(const MatmulProblem p, uint32_t row_tiles) {
  // Neighbouring thread blocks share their weights, in L2.
  const int64_t first_row = int64_t{blockIdx.x % row_tiles} * kRows;
  const int64_t first_column = int64_t{blockIdx.x / row_tiles} * kColumns;
  // Past the edge, the last row or column is computed again and not stored.
  const int last_row = min(p.m - first_row, int64_t{kRows}) - 1;
  const int last_column = min(p.n - first_column, int64_t{kColumns}) - 1;
  const int k = p.k, blocks = block_count(k);
  const T* x = static_cast<const T*>(p.x) + first_row * k;
  const uint8_t* codes = p.codes + first_column * (k / 2);
  const uint8_t* block_scales = p.block_scales + first_column * blocks;

  float sums[kRows][kColumns] = {};
  for (int block = threadIdx.x; block < blocks; block += blockDim.x) {
    const int available = k - block * kBlockSize;
    uint64_t words[kColumns];
    float scales[kColumns];
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      const int column = min(c, last_column);
      const uint8_t* source = codes + (column * (k / 2) + block * kHalfBlock);
      words[c] = load_codes<uint64_t, kWhole>(source, available);
      scales[c] = decode_scale(__ldg(block_scales + (column * blocks + block))) * kIntoScale;
    }
#pragma unroll(kRows > 1 ? 1 : 2)  // Unrolled, taller tiles hoist their loads into too many registers.
    for (int half = 0; half < 2; ++half) {
      float weights[kColumns][kHalfBlock];
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
#pragma unroll
        for (int i = 0; i < kHalfBlock; ++i) {
          weights[c][i] = decode_value_unscaled(words[c] >> 32 * half, i) * scales[c];
        }
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const T* source = x + int64_t{min(r, last_row)} * k + block * kBlockSize + half * kHalfBlock;
        float values[kHalfBlock];
        if constexpr (kWhole) {
          load_aligned(source, values);
        } else {
          load_partial(source, available - half * kHalfBlock, values);
        }
#pragma unroll
        for (int c = 0; c < kColumns; ++c) {
#pragma unroll
          for (int i = 0; i < kHalfBlock; ++i) sums[r][c] = fmaf(values[i], weights[c][i], sums[r][c]);
        }
      }
    }
  }

  __shared__ float warp_sums[kMaxWarps][kRows][kColumns];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
#pragma unroll
      for (int lanes = 16; lanes > 0; lanes /= 2) sums[r][c] += __shfl_xor_sync(~0u, sums[r][c], lanes);
      if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32][r][c] = sums[r][c];
    }
  }
  __syncthreads();

  static_assert(kRows * kColumns <= 32, "a single warp must be able to store the tile");
  const int r = threadIdx.x / kColumns, c = threadIdx.x % kColumns;
  if (r > last_row || c > last_column) return;
  float sum = 0;
  for (int warp = 0; warp < blockDim.x / 32; ++warp) sum += warp_sums[warp][r][c];
  const int64_t column = first_column + c;
  const float bias = p.bias ? load_element(p.bias, p.bias_type, column) : 0.0f;
  store_element(p.y, p.y_type, (first_row + r) * p.n + column,
                fmaf(sum * p.row_scales[column], kIntoSum, bias));
}

template <int kRows>
cudaError_t launch_tile(const MatmulProblem& p, cudaStream_t stream) {
  const int64_t row_tiles = ceil_div(p.m, kRows);
  const int warps = std::min<int64_t>(kMaxWarps, ceil_div(block_count(p.k), 32));
  return with_type(p.x_type, [&](auto type) {
    using T = decltype(type);
    return launch(p.k % kBlockSize ? gemv<T, kRows, false> : gemv<T, kRows, true>,
                  row_tiles * ceil_div(p.n, kColumns), 32 * warps, stream, p, row_tiles);
  });
}

}  // namespace

cudaError_t launch_gemv(const MatmulProblem& problem, int row_tile, cudaStream_t stream) {
  switch (row_tile) {
    case 1:
      return launch_tile<1>(problem, stream);
    case 2:
      return launch_tile<2>(problem, stream);
    case 4:
      return launch_tile<4>(problem, stream);
    case 8:
      return launch_tile<8>(problem, stream);
    default:
      return cudaErrorInvalidValue;
  }
}

}  // namespace nvfp4
