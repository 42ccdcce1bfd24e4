// The dequantizer: code x (block scale x row scale) in float32, rounded once.
//
// Most of its traffic is stores, so work is cut to suit them. A vector is 16 bytes of the result. Consecutive
// threads own consecutive vectors, running on from row to row, and a thread loads all its kVectors vectors
// before it stores the first.
//
// A [k, n] result is cut as transposed_tile.cuh describes.
#include "kernels/codec/dequantize.h"
#include "kernels/codec/transposed_tile.cuh"
#include "kernels/common/elements.cuh"
#include "kernels/common/launch.cuh"

namespace nvfp4 {
namespace {

using namespace codec;
using namespace elements;

using Tile = TransposedTile;

constexpr int kThreads = Tile::kThreads;
constexpr int kVectors = 4;
template <typename T>
constexpr int kVectorSize = 16 / sizeof(T);

// kVectorized says that no vector is cut short and that every access is aligned.
template <typename T, bool kVectorized>
__global__ void __launch_bounds__(kThreads)
    dequantize_rows(const DequantizeProblem p, const FastDivider rows) {
  using Word = std::conditional_t<kVectorSize<T> == 8, uint32_t, uint16_t>;
  const uint32_t k = p.k, blocks = block_count(k);
  uint32_t words[kVectors], scale_bytes[kVectors];
  float row_scales[kVectors];
  int64_t offsets[kVectors];
  int counts[kVectors];
#pragma unroll
  for (int c = 0; c < kVectors; ++c) {
    const uint64_t vector = (uint64_t{blockIdx.x} * kVectors + c) * kThreads + threadIdx.x;
    const int64_t row = rows.quotient(vector);
    const uint32_t column = (vector - row * rows.divisor()) * kVectorSize<T>;
    counts[c] = row >= p.batch * p.n ? 0 : kVectorized ? kVectorSize<T> : k - column;
    offsets[c] = kVectorized ? vector * kVectorSize<T> : row * k + column;
    if (counts[c] == 0) continue;
    words[c] = load_codes<Word, kVectorized>(p.codes + (offsets[c] >> 1), counts[c]);
    scale_bytes[c] = __ldg(p.block_scales + row * blocks + column / kBlockSize);
    row_scales[c] = load_global<float, kVectorized>(p.row_scales + row);
  }
#pragma unroll
  for (int c = 0; c < kVectors; ++c) {
    if (counts[c] == 0) return;
    const float step = decode_scale(scale_bytes[c]) * row_scales[c];
    float values[kVectorSize<T>];
#pragma unroll
    for (int i = 0; i < kVectorSize<T>; ++i) values[i] = decode_value(words[c], i) * step;
    T* destination = static_cast<T*>(p.a) + offsets[c];
    if constexpr (kVectorized) {
      store_aligned(destination, values);
    } else {
      store_partial(destination, counts[c], values);
    }
  }
}

template <typename T, bool kVectorized>
__global__ void __launch_bounds__(kThreads)
    dequantize_columns(const DequantizeProblem p, const Tile::Grid grid) {
  __shared__ Tile::Shared<uint64_t> codes;
  __shared__ Tile::Shared<float> steps;
  const Tile tile(grid, p.n, p.k);
  const uint32_t k = p.k;

  uint64_t words[2] = {};
  uint32_t scale_bytes[2] = {};
  float row_scales[2] = {};
#pragma unroll
  for (int pass = 0; pass < 2; ++pass) {
    if (const auto at = Tile::packed_position(pass); tile.holds(at)) {
      const int64_t row = tile.first_row + at.column;
      const int block = tile.first_block + at.block;
      const uint8_t* source = p.codes + row * (k / 2) + block * (kBlockSize / 2);
      words[pass] = load_codes<uint64_t, kVectorized>(source, tile.available(at));
      scale_bytes[pass] = __ldg(p.block_scales + row * block_count(k) + block);
      row_scales[pass] = load_global<float, kVectorized>(p.row_scales + row);
    }
  }
#pragma unroll
  for (int pass = 0; pass < 2; ++pass) {
    const auto at = Tile::packed_position(pass);
    codes[at.column][at.block] = words[pass];
    steps[at.column][at.block] = decode_scale(scale_bytes[pass]) * row_scales[pass];
  }
  __syncthreads();

  const auto at = Tile::dense_position();
  if (!tile.holds(at)) return;
  T* destination = static_cast<T*>(p.a) + tile.dense_offset(at, p.n);
#pragma unroll
  for (int i = 0; i < kBlockSize; ++i, destination += p.n) {
    float pair[2];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      pair[j] =
          decode_value(codes[at.column + j][at.block] >> i / 8 * 32, i % 8) * steps[at.column + j][at.block];
    }
    if constexpr (kVectorized) {
      store_aligned(destination, pair);
    } else {
      store_partial(destination, i < tile.available(at) ? tile.columns - at.column : 0, pair);
    }
  }
}

template <typename T>
cudaError_t launch_for(const DequantizeProblem& p, cudaStream_t stream) {
  const bool inputs_are_aligned = is_aligned(p.codes, 8) && is_aligned(p.row_scales, 4);
  if (!p.transposed) {
    const int64_t vectors = ceil_div(p.k, kVectorSize<T>);
    const bool vectorized = inputs_are_aligned && p.k % kVectorSize<T> == 0 && is_aligned(p.a, 16);
    return launch_1d(
        vectorized ? preloaded<dequantize_rows<T, true>>() : preloaded<dequantize_rows<T, false>>(),
        ceil_div(p.batch * p.n * vectors, kThreads * kVectors), kThreads, stream, p, FastDivider(vectors));
  }
  const Tile::Grid grid(p.n, p.k);
  const bool vectorized =
      inputs_are_aligned && p.k % kBlockSize == 0 && p.n % 2 == 0 && is_aligned(p.a, 2 * sizeof(T));
  return launch_1d(
      vectorized ? preloaded<dequantize_columns<T, true>>() : preloaded<dequantize_columns<T, false>>(),
      grid.size(p.batch), kThreads, stream, p, grid);
}

}  // namespace

cudaError_t load_dequantize() { return load_listed_kernels(); }

cudaError_t launch_dequantize(const DequantizeProblem& p, cudaStream_t stream) {
  return with_type(p.a_type, [&](auto type) { return launch_for<decltype(type)>(p, stream); });
}

}  // namespace nvfp4
