// y = epilogue(x * w^T) on CUDA cores: for SM75, and for every even K that tensor cores cannot take.
//
//   who              owns
//   a thread block   a kTileM x kTileN tile of y, over all of K
//   a thread         of that, scale blocks t, t + threads, t + 2 threads, ...
//
// A thread adds its products in order of k, then lanes are added in a butterfly, then warps in order. The
// number of threads depends on K alone, so an output's bits depend neither on the tiling nor on M or N.
//
// Decoding a weight takes four instructions and is shared by the tile's kTileM rows. Converting a value of x
// takes one and is shared by its kTileN columns: more would leave narrow matrices too few thread blocks.
#include <algorithm>

#include "kernels/codec/block.h"
#include "kernels/common/elements.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/gemv_sm75/gemv.h"

namespace nvfp4 {
namespace {

using namespace codec;
using namespace elements;

constexpr int kTileN = 4;
constexpr int kMaxWarps = 4;
constexpr int kHalfBlock = kBlockSize / 2;

// Decoded codes are 2^-126 too small. The block scale can take 2^118 of that without overflowing (448 < 2^9),
// which leaves exact, normal products. The accumulator gets the rest in the end.
constexpr float kIntoScale = 0x1p118f;
constexpr float kIntoAccumulator = 0x1p8f;

// A dense product counts as one group.
struct TileCounts {
  uint32_t group_m;           // Rows of x in a group.
  uint32_t m_tiles, n_tiles;  // In a group.
};

// kVectorized says that K is a multiple of the block size and that every operand is aligned.
template <typename T, int kTileM, bool kVectorized>
__global__ void __launch_bounds__(kMaxWarps * 32, 1) gemv(const MatmulProblem p, const TileCounts counts) {
  // Neighbouring thread blocks share their weights, in L2.
  const uint32_t weight_tile = blockIdx.x / counts.m_tiles,
                 group = p.groups ? weight_tile / counts.n_tiles : 0;
  const uint32_t m_in_group = blockIdx.x % counts.m_tiles * kTileM;
  const int64_t m_begin = int64_t{group} * counts.group_m + m_in_group;
  const int64_t n_begin = int64_t{weight_tile - group * counts.n_tiles} * kTileN;
  const int64_t first_weight_row = group * p.n + n_begin;
  // Past the edge, the last m or n is computed again and not stored.
  const int last_m = min(counts.group_m - m_in_group, kTileM) - 1;
  const int last_n = min(p.n - n_begin, int64_t{kTileN}) - 1;
  const int k = p.k, blocks = block_count(k);
  const T* x = static_cast<const T*>(p.x) + m_begin * k;
  const uint8_t* codes = p.codes + first_weight_row * (k / 2);
  const uint8_t* block_scales = p.block_scales + first_weight_row * blocks;

  float accumulators[kTileM][kTileN] = {};
  for (int block = threadIdx.x; block < blocks; block += blockDim.x) {
    const int available = k - block * kBlockSize;
    uint64_t words[kTileN];
    float scales[kTileN];
#pragma unroll
    for (int n = 0; n < kTileN; ++n) {
      const int row = min(n, last_n);
      words[n] = load_codes<uint64_t, kVectorized>(codes + (row * (k / 2) + block * kHalfBlock), available);
      scales[n] = decode_scale(__ldg(block_scales + (row * blocks + block))) * kIntoScale;
    }
#pragma unroll(kTileM > 1 ? 1 : 2)  // Unrolled, taller tiles hoist their loads into too many registers.
    for (int half = 0; half < 2; ++half) {
      float weights[kTileN][kHalfBlock];
#pragma unroll
      for (int n = 0; n < kTileN; ++n) {
#pragma unroll
        for (int i = 0; i < kHalfBlock; ++i) {
          weights[n][i] = decode_value_unscaled(words[n] >> 32 * half, i) * scales[n];
        }
      }
#pragma unroll
      for (int m = 0; m < kTileM; ++m) {
        const T* source = x + int64_t{min(m, last_m)} * k + block * kBlockSize + half * kHalfBlock;
        float values[kHalfBlock];
        if constexpr (kVectorized) {
          load_aligned(source, values);
        } else {
          load_partial(source, available - half * kHalfBlock, values);
        }
#pragma unroll
        for (int n = 0; n < kTileN; ++n) {
#pragma unroll
          for (int i = 0; i < kHalfBlock; ++i)
            accumulators[m][n] = fmaf(values[i], weights[n][i], accumulators[m][n]);
        }
      }
    }
  }

  __shared__ float warp_sums[kMaxWarps][kTileM][kTileN];
#pragma unroll
  for (int m = 0; m < kTileM; ++m) {
#pragma unroll
    for (int n = 0; n < kTileN; ++n) {
      const float sum = warp_sum(accumulators[m][n]);
      if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32][m][n] = sum;
    }
  }
  __syncthreads();

  static_assert(kTileM * kTileN <= 32, "a single warp must be able to store the tile");
  const int m = threadIdx.x / kTileN, n = threadIdx.x % kTileN;
  if (m > last_m || n > last_n) return;
  float sum = 0;
  for (int warp = 0; warp < blockDim.x / 32; ++warp) sum += warp_sums[warp][m][n];
  const ColumnOperands column =
      ColumnLoad<kVectorized>(p.epilogue, first_weight_row + n, true).get(p.epilogue);
  store_results<kVectorized>(p.epilogue, (m_begin + m) * p.n + n_begin + n, 0, 1,
                             column.apply(sum * kIntoAccumulator), 0);
}

template <int kTileM>
cudaError_t launch_tile(const MatmulProblem& p, cudaStream_t stream) {
  const int64_t groups = std::max(p.groups, 1), group_m = p.m / groups;
  const int64_t m_tiles = ceil_div(group_m, kTileM), n_tiles = ceil_div(p.n, kTileN);
  const int warps = std::min<int64_t>(kMaxWarps, ceil_div(block_count(p.k), 32));
  const bool vectorized = p.k % kBlockSize == 0 && is_aligned(p.x, 16) && is_aligned(p.codes, 8) &&
                          p.epilogue.has_aligned_elements();
  return with_type(p.x_type, [&](auto type) {
    using T = decltype(type);
    return launch_1d(vectorized ? preloaded<gemv<T, kTileM, true>>() : preloaded<gemv<T, kTileM, false>>(),
                     groups * m_tiles * n_tiles, 32 * warps, stream, p,
                     TileCounts{uint32_t(group_m), uint32_t(m_tiles), uint32_t(n_tiles)});
  });
}

}  // namespace

cudaError_t load_gemv() { return load_listed_kernels(); }

cudaError_t launch_gemv(const MatmulProblem& problem, const GemvTiling& tiling, cudaStream_t stream) {
  switch (tiling.tile_m) {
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
