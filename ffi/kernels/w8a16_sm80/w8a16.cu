// Weight-only FP8 on tensor cores, for so few rows of x that reading the weight sets the time.
//
// The weight goes from memory to registers, is widened there, and is the MMA's A operand, so that M is the
// narrow side. A sum does not care for the order of K, so each lane takes 16 consecutive k of both operands,
// which it loads whole.
//
//   who               owns
//   block             16 kTilesN of n, and 8 kTilesM of m
//   warp w            the chunks w, w + kWarps, ... of K. The warps' sums meet in shared memory, in order
//   lane 4 g + t      n = g and g + 8 of each tile, m = g of each tile, and k = 16 t ... 16 t + 15 of each
//                     half of a chunk
//
// A chunk is one 128-byte line of each row, and a warp has one in flight: more warps beat a deeper
// pipeline. Blocks are small and many, which spreads any N over the GPU with no planning.
#include "kernels/common/launch.cuh"
#include "kernels/common/m_tiles.cuh"
#include "kernels/common/unaligned.cuh"
#include "kernels/ptx/sm80.cuh"
#include "kernels/w8a16_sm80/w8a16.h"
#include "kernels/w8a16_sm80/widen.cuh"

namespace nvfp4 {
namespace {

constexpr int kHalfK = kW8A16ChunkK / 2;

__device__ __forceinline__ uint32_t word_of(const uint4& words, int i) {
  return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

template <class T, int kTilesM, int kTilesN, int kWarps, bool kAligned>
struct Tile {
  // A lane's part of a chunk of the weight, by tile, by n = g or g + 8, and by half.
  struct Chunk {
    uint4 values[kTilesN][2][2];
    float scales[kTilesN][2];
  };

  const W8A16Problem& p;
  const MTile rows;
  const int size_n = p.product.n, size_k = p.product.k, first_n = blockIdx.x * 16 * kTilesN;
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  float4 sums[kTilesM][kTilesN] = {};
  uint4 x[kTilesM][4];  // Of one chunk, by tile and by run of eight k.

  // Past the end of K the values are zeros. Past the end of N the last row is read again, and not stored.
  __device__ __forceinline__ void load(Chunk& to, int chunk) const {
#pragma unroll
    for (int i = 0; i < 2 * kTilesN; ++i) {
      const int64_t n = int64_t{rows.group} * size_n + min(first_n + 8 * i + g, size_n - 1);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int k = chunk * kW8A16ChunkK + half * kHalfK + 16 * t;
        uint4& values = to.values[i / 2][i % 2][half] = {};
        if constexpr (kAligned) {
          load_streaming(values, p.values + n * size_k + k, k < size_k);
        } else if (k < size_k) {
          values = load_16_bytes(p.values + n * size_k + k);
        }
      }
      to.scales[i / 2][i % 2] =
          load_global<float, kAligned>(p.scales + n * p.scale_columns + min(chunk, p.scale_columns - 1));
    }
  }

  __device__ __forceinline__ void load_x(int chunk) {
#pragma unroll
    for (int i = 0; i < 4 * kTilesM; ++i) {
      const int m = i / 4 * 8 + g, k = chunk * kW8A16ChunkK + i % 4 / 2 * kHalfK + 16 * t + i % 2 * 8;
      const T* from = static_cast<const T*>(p.product.x) + int64_t{rows.begin + m} * size_k + k;
      uint4& to = x[i / 4][i % 4] = {};
      if (m < rows.size && k < size_k) {
        to = kAligned ? __ldg(reinterpret_cast<const uint4*>(from)) : load_16_bytes(from);
      }
    }
  }

  __device__ __forceinline__ void multiply(const Chunk& w) {
    float4 unscaled[kTilesM][kTilesN] = {};
#pragma unroll
    for (int run = 0; run < 4; ++run) {  // Eight of the lane's k at a time: two MMAs deep.
      const int half = run / 2;
#pragma unroll
      for (int step = 0; step < 2; ++step) {
#pragma unroll
        for (int j = 0; j < kTilesN; ++j) {
          const uint32_t upper = word_of(w.values[j][0][half], run % 2 * 2 + step);
          const uint32_t lower = word_of(w.values[j][1][half], run % 2 * 2 + step);
          const uint4 a = {widen<T>(upper, pair_selector(0)), widen<T>(lower, pair_selector(0)),
                           widen<T>(upper, pair_selector(1)), widen<T>(lower, pair_selector(1))};
#pragma unroll
          for (int i = 0; i < kTilesM; ++i) {
            mma_sync<T>(unscaled[i][j], a, word_of(x[i][run], 2 * step), word_of(x[i][run], 2 * step + 1));
          }
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kTilesM; ++i) {
#pragma unroll
      for (int j = 0; j < kTilesN; ++j) {
        const float4 u = unscaled[i][j];
        const float upper = w.scales[j][0], lower = w.scales[j][1];
        sums[i][j] = sums[i][j] + float4{u.x * upper, u.y * upper, u.z * lower, u.w * lower};
      }
    }
  }

  // Adds the warps' sums and the residual, and rounds once.
  __device__ __forceinline__ void store(int warp) const {
    constexpr int kHeight = 8 * kTilesM, kWidth = 16 * kTilesN;
    __shared__ float partial[kWarps][kHeight][kWidth + 4];  // The padding spreads a store over all banks.
#pragma unroll
    for (int i = 0; i < kTilesM; ++i) {
#pragma unroll
      for (int j = 0; j < kTilesN; ++j) {
        const auto pair = partial[warp] + 8 * i + 2 * t;
        const int n = 16 * j + g;
        pair[0][n] = sums[i][j].x, pair[1][n] = sums[i][j].y;
        pair[0][n + 8] = sums[i][j].z, pair[1][n + 8] = sums[i][j].w;
      }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < kHeight * kWidth; i += 32 * kWarps) {
      const int m = i / kWidth, n = first_n + i % kWidth;
      if (m >= rows.size || n >= size_n) continue;
      const int64_t at = int64_t{rows.begin + m} * size_n + n;
      const float residual =
          p.residual ? float(load_global<T, kAligned>(static_cast<const T*>(p.residual) + at)) : 0;
      float sum = 0;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) sum += partial[w][m][i % kWidth];
      store_global<kAligned>(static_cast<T*>(p.product.epilogue.y) + at, T(sum + residual));
    }
  }
};

template <class T, int kTilesM, int kTilesN, int kWarps, int kBlocks, bool kAligned>
__global__ void __launch_bounds__(32 * kWarps, kBlocks) w8a16(const __grid_constant__ W8A16Problem p) {
  __shared__ uint2 table[kMaxGroups + 1];
  const MTiles<kAligned> tiles(p.product, p.product.groups, 8 * kTilesM, table);
  if (p.product.groups && blockIdx.y >= tiles.size()) return;
  Tile<T, kTilesM, kTilesN, kWarps, kAligned> tile{p, tiles[blockIdx.y]};
  typename decltype(tile)::Chunk w;
  const int warp = warp_index(), chunks = ceil_div(tile.size_k, kW8A16ChunkK);
  tile.load_x(warp), tile.load(w, warp);
  for (int chunk = warp; chunk < chunks; chunk += kWarps) {
    tile.multiply(w);
    tile.load_x(chunk + kWarps), tile.load(w, chunk + kWarps);
  }
  tile.store(warp);
}

template <class T, int kTilesM, int kTilesN, int kWarps, int kBlocks, bool kAligned = true>
cudaError_t launch_tiles(const W8A16Problem& p, cudaStream_t stream, int cluster_blocks) {
  const int n_tiles = ceil_div(p.product.n, 16 * kTilesN);  // Blocks past them store nothing.
  const dim3 blocks(ceil_div(n_tiles, cluster_blocks) * cluster_blocks, most_m_tiles(p.product, 8 * kTilesM));
  return launch(preloaded<w8a16<T, kTilesM, kTilesN, kWarps, kBlocks, kAligned>>(),
                {blocks, 32 * kWarps, 0, cluster_blocks}, stream, p);
}

template <class T>
cudaError_t launch_type(const W8A16Problem& p, cudaStream_t stream, int cluster_blocks) {
  const bool aligned = is_aligned(p.product.x, 16) && is_aligned(p.values, 16) && is_aligned(p.scales, 4) &&
                       is_aligned(p.product.group_sizes, 4) && is_aligned(p.residual, 2) &&
                       is_aligned(p.product.epilogue.y, 2);
  if (!aligned) return launch_tiles<T, 1, 1, 8, 1, false>(p, stream, cluster_blocks);
  if (p.product.m > 8 * std::max(p.product.groups, 1))
    return launch_tiles<T, 2, 2, 4, 2>(p, stream, cluster_blocks);
  return launch_tiles<T, 1, 1, 8, 3>(p, stream, cluster_blocks);
}

}  // namespace

cudaError_t launch_w8a16(const W8A16Problem& p, cudaStream_t stream, int cluster_blocks) {
  return p.product.x_type == DType::kF16 ? launch_type<__half>(p, stream, cluster_blocks)
                                         : launch_type<__nv_bfloat16>(p, stream, cluster_blocks);
}

cudaError_t load_w8a16() { return load_listed_kernels(); }

}  // namespace nvfp4
