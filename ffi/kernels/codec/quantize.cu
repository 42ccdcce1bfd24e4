// The quantizer. A thread turns whole blocks of 16 values into bytes with block.h, in registers.
//
// Of an [n, k] input, consecutive threads own consecutive blocks, running on from row to row. A [k, n] input
// is cut as transposed_tile.cuh describes. Plain absmax takes about 20 instructions a value, which an H200
// issues in the time that its memory needs.
#include "kernels/codec/quantize.h"
#include "kernels/codec/transposed_tile.cuh"
#include "kernels/common/elements.cuh"
#include "kernels/common/launch.cuh"

namespace nvfp4 {
namespace {

using namespace codec;
using namespace elements;

using Tile = TransposedTile;

constexpr int kThreads = Tile::kThreads;

// Thread blocks per SM. Only plain absmax is bound by memory, and so worth a cap on its registers.
template <bool kMse, bool kVectorized>
constexpr int kResident = kMse || !kVectorized ? 1 : 4;

// In all that follows, kVectorized says that no block is cut short and that every access is aligned.
template <typename T, bool kMse, bool kVectorized>
__device__ __forceinline__ Block quantize_in_row(const QuantizeProblem& p, int64_t row,
                                                 float (&x)[kBlockSize]) {
  const Block block =
      quantize_block<kMse>(x, load_global<float, kVectorized>(p.given_scales + row), kLargest<T>);
  // Several threads may write it, all the same bits.
  if (!block.finite) store_global<kVectorized>(p.row_scales + row, NAN);
  return block;
}

template <bool kVectorized>
__device__ __forceinline__ void store(const QuantizeProblem& p, int64_t row, uint32_t blocks, int block,
                                      uint64_t codes, uint32_t scale) {
  p.block_scales[row * blocks + block] = scale;
  if constexpr (kVectorized) {
    reinterpret_cast<uint64_t*>(p.codes)[row * blocks + block] = codes;
  } else {
    const int row_bytes = p.k / 2, end = min(row_bytes, (block + 1) * 8);
#pragma unroll 1
    for (int i = block * 8; i < end; ++i, codes >>= 8) p.codes[row * row_bytes + i] = codes;
  }
}

template <typename T, bool kMse, bool kVectorized>
__global__ void __launch_bounds__(kThreads, kResident<kMse, kVectorized>)
    quantize_rows(const QuantizeProblem p, const FastDivider rows) {
  const uint64_t index = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row = rows.quotient(index);
  const int block = index - row * rows.divisor();
  if (row >= p.batch * p.n) return;

  float x[kBlockSize];
  const T* a = static_cast<const T*>(p.a);
  if constexpr (kVectorized) {
    load_aligned(a + index * kBlockSize, x);
  } else {
    load_partial(a + row * p.k + block * kBlockSize, p.k - block * kBlockSize, x);
  }
  const Block result = quantize_in_row<T, kMse, kVectorized>(p, row, x);
  store<kVectorized>(p, row, rows.divisor(), block, result.codes, result.scale);
}

template <typename T, bool kMse, bool kVectorized>
__global__ void __launch_bounds__(kThreads, kResident<kMse, kVectorized>)
    quantize_columns(const QuantizeProblem p, const Tile::Grid grid) {
  __shared__ Tile::Shared<uint64_t> codes;
  __shared__ Tile::Shared<uint8_t> scales;
  const Tile tile(grid, p.n, p.k);

  if (const auto at = Tile::dense_position(); tile.holds(at)) {
    const T* source = static_cast<const T*>(p.a) + tile.dense_offset(at, p.n);
    float pairs[kBlockSize][2];
#pragma unroll
    for (int i = 0; i < kBlockSize; ++i, source += p.n) {
      if constexpr (kVectorized) {
        load_aligned(source, pairs[i]);
      } else {
        load_partial(source, i < tile.available(at) ? tile.columns - at.column : 0, pairs[i]);
      }
    }
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      if (!kVectorized && at.column + j == tile.columns) break;
      float x[kBlockSize];
#pragma unroll
      for (int i = 0; i < kBlockSize; ++i) x[i] = pairs[i][j];
      const Block result = quantize_in_row<T, kMse, kVectorized>(p, tile.first_row + at.column + j, x);
      codes[at.column + j][at.block] = result.codes;
      scales[at.column + j][at.block] = result.scale;
    }
  }
  __syncthreads();

#pragma unroll
  for (int pass = 0; pass < 2; ++pass) {
    if (const auto at = Tile::packed_position(pass); tile.holds(at)) {
      store<kVectorized>(p, tile.first_row + at.column, block_count<uint32_t>(p.k),
                         tile.first_block + at.block, codes[at.column][at.block],
                         scales[at.column][at.block]);
    }
  }
}

template <typename T, bool kMse>
cudaError_t launch_for(const QuantizeProblem& p, cudaStream_t stream) {
  const int64_t blocks = block_count(p.k);
  // A thread loads a block of a row, or two adjacent values from each of 16 rows.
  const bool a_is_aligned =
      p.transposed ? p.n % 2 == 0 && is_aligned(p.a, 2 * sizeof(T)) : is_aligned(p.a, 16);
  const bool vectorized = p.k % kBlockSize == 0 && a_is_aligned && is_aligned(p.codes, 8) &&
                          is_aligned(p.given_scales, 4) && is_aligned(p.row_scales, 4);
  if (!p.transposed) {
    return launch_1d(
        vectorized ? preloaded<quantize_rows<T, kMse, true>>() : preloaded<quantize_rows<T, kMse, false>>(),
        ceil_div(p.batch * p.n * blocks, kThreads), kThreads, stream, p, FastDivider(blocks));
  }
  const Tile::Grid grid(p.n, p.k);
  return launch_1d(vectorized ? preloaded<quantize_columns<T, kMse, true>>()
                              : preloaded<quantize_columns<T, kMse, false>>(),
                   grid.size(p.batch), kThreads, stream, p, grid);
}

}  // namespace

cudaError_t load_quantize() { return load_listed_kernels(); }

cudaError_t launch_quantize(const QuantizeProblem& p, cudaStream_t stream) {
  // A row is spread over thread blocks, so none of them could write its scale without racing another's NaN.
  const size_t bytes = p.batch * p.n * sizeof(float);
  const cudaError_t copied =
      cudaMemcpyAsync(p.row_scales, p.given_scales, bytes, cudaMemcpyDeviceToDevice, stream);
  if (copied != cudaSuccess) return copied;
  return with_type(p.a_type, [&](auto type) {
    using T = decltype(type);
    return p.mse ? launch_for<T, true>(p, stream) : launch_for<T, false>(p, stream);
  });
}

}  // namespace nvfp4
