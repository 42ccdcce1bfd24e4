// The dequantizer: code x (block scale x row scale) in float32, rounded once.
//
// Most of its traffic is stores, so work is cut to suit them. A chunk is 16 bytes of the result. Consecutive
// threads own consecutive chunks, running on from row to row, and a thread loads all its kChunks chunks
// before it stores the first.
//
// A [k, n] result is cut as transposed_tile.cuh describes.
#include "kernels/dequantize.h"
#include "kernels/elements.cuh"
#include "kernels/transposed_tile.cuh"

namespace nvfp4 {
namespace {

using namespace codec;
using namespace elements;

using Tile = TransposedTile;

constexpr int kThreads = Tile::kThreads;
constexpr int kChunks = 4;
template <typename T>
constexpr int kChunkSize = 16 / sizeof(T);

// kWhole says that K is a multiple of the chunk size, which also aligns every chunk.
template <typename T, bool kWhole>
__global__ void __launch_bounds__(kThreads) dequantize_rows(const DequantizeProblem p, const Divider rows) {
  using Word = std::conditional_t<kChunkSize<T> == 8, uint32_t, uint16_t>;
  const uint32_t k = p.k, blocks = block_count(k);
  uint32_t words[kChunks], scale_bytes[kChunks];
  float row_scales[kChunks];
  int64_t offsets[kChunks];
  int counts[kChunks];
#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    const uint64_t chunk = (uint64_t{blockIdx.x} * kChunks + c) * kThreads + threadIdx.x;
    const int64_t row = rows.quotient(chunk);
    const uint32_t column = (chunk - row * rows.divisor()) * kChunkSize<T>;
    counts[c] = row >= p.batch * p.n ? 0 : kWhole ? kChunkSize<T> : k - column;
    offsets[c] = kWhole ? chunk * kChunkSize<T> : row * k + column;
    if (counts[c] == 0) continue;
    words[c] = load_codes<Word, kWhole>(p.codes + (offsets[c] >> 1), counts[c]);
    scale_bytes[c] = __ldg(p.block_scales + row * blocks + column / kBlockSize);
    row_scales[c] = __ldg(p.row_scales + row);
  }
#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    if (counts[c] == 0) return;
    const float step = decode_scale(scale_bytes[c]) * row_scales[c];
    float values[kChunkSize<T>];
#pragma unroll
    for (int i = 0; i < kChunkSize<T>; ++i) values[i] = decode_value(words[c], i) * step;
    T* target = static_cast<T*>(p.a) + offsets[c];
    if constexpr (kWhole) {
      store_aligned(target, values);
    } else {
      store_partial(target, counts[c], values);
    }
  }
}

// Here kWhole says that K is a multiple of the block size and that N is even.
template <typename T, bool kWhole>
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
    if (const auto at = Tile::packed_place(pass); tile.holds(at)) {
      const int64_t row = tile.first_row + at.column;
      const int block = tile.first_block + at.block;
      const uint8_t* source = p.codes + row * (k / 2) + block * (kBlockSize / 2);
      words[pass] = load_codes<uint64_t, kWhole>(source, tile.available(at));
      scale_bytes[pass] = __ldg(p.block_scales + row * block_count(k) + block);
      row_scales[pass] = __ldg(p.row_scales + row);
    }
  }
#pragma unroll
  for (int pass = 0; pass < 2; ++pass) {
    const auto at = Tile::packed_place(pass);
    codes[at.column][at.block] = words[pass];
    steps[at.column][at.block] = decode_scale(scale_bytes[pass]) * row_scales[pass];
  }
  __syncthreads();

  const auto at = Tile::dense_place();
  if (!tile.holds(at)) return;
  T* target = static_cast<T*>(p.a) + tile.dense_offset(at, p.n);
#pragma unroll
  for (int i = 0; i < kBlockSize; ++i, target += p.n) {
    float pair[2];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      pair[j] =
          decode_value(codes[at.column + j][at.block] >> i / 8 * 32, i % 8) * steps[at.column + j][at.block];
    }
    if constexpr (kWhole) {
      store_aligned(target, pair);
    } else {
      store_partial(target, i < tile.available(at) ? tile.columns - at.column : 0, pair);
    }
  }
}

template <typename T>
cudaError_t launch_for(const DequantizeProblem& p, cudaStream_t stream) {
  if (!p.transposed) {
    const int64_t chunks = ceil_div(p.k, kChunkSize<T>);
    return launch(p.k % kChunkSize<T> ? dequantize_rows<T, false> : dequantize_rows<T, true>,
                  ceil_div(p.batch * p.n * chunks, kThreads * kChunks), kThreads, stream, p, Divider(chunks));
  }
  const Tile::Grid grid(p.n, p.k);
  return launch(p.k % kBlockSize || p.n % 2 ? dequantize_columns<T, false> : dequantize_columns<T, true>,
                grid.size(p.batch), kThreads, stream, p, grid);
}

}  // namespace

cudaError_t launch_dequantize(const DequantizeProblem& p, cudaStream_t stream) {
  return with_type(p.a_type, [&](auto type) { return launch_for<decltype(type)>(p, stream); });
}

}  // namespace nvfp4
