// The dequantizer: code x (block scale x row scale) in float32, rounded once.
//
// Four fifths of its traffic is stores, so work is cut to suit them. A chunk is 8 values: one word of codes
// in, and 16 bytes of a 16-bit type out. Consecutive threads own consecutive chunks, running on from row to
// row, and a thread loads all its kChunks chunks before it stores the first.
#include "kernels/dequantize.h"
#include "kernels/elements.cuh"

namespace nvfp4 {
namespace {

using namespace codec;
using namespace elements;

constexpr int kThreads = 256;
constexpr int kChunks = 4;
constexpr int kChunkSize = 8;

// kWhole says that K is a multiple of the chunk size, which also aligns every chunk.
template <typename T, bool kWhole>
__global__ void __launch_bounds__(kThreads) dequantize(const DequantizeProblem p, const Divider rows) {
  const uint32_t k = p.k, blocks = (k + kBlockSize - 1) / kBlockSize;
  uint32_t words[kChunks], scale_bytes[kChunks];
  float row_scales[kChunks];
  int64_t offsets[kChunks];
  int counts[kChunks];
#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    const uint64_t chunk = (uint64_t{blockIdx.x} * kChunks + c) * kThreads + threadIdx.x;
    const int64_t row = rows.quotient(chunk);
    const uint32_t column = (chunk - row * rows.divisor()) * kChunkSize;
    counts[c] = row >= p.n ? 0 : kWhole ? kChunkSize : k - column;
    offsets[c] = kWhole ? chunk * kChunkSize : row * k + column;
    if (counts[c] == 0) continue;
    const uint8_t* codes = p.codes + (offsets[c] >> 1);
    words[c] = kWhole ? __ldg(reinterpret_cast<const uint32_t*>(codes))
                      : load_partial_codes<uint32_t>(codes, counts[c]);
    scale_bytes[c] = __ldg(p.block_scales + row * blocks + column / kBlockSize);
    row_scales[c] = __ldg(p.row_scales + row);
  }
#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    if (counts[c] == 0) return;
    const float step = decode_scale(scale_bytes[c]) * row_scales[c];
    float values[kChunkSize];
#pragma unroll
    for (int i = 0; i < kChunkSize; ++i) values[i] = decode_value(words[c], i) * step;
    T* target = static_cast<T*>(p.a) + offsets[c];
    if constexpr (kWhole) {
      store_aligned(target, values);
    } else {
#pragma unroll
      for (int i = 0; i < kChunkSize; ++i) {
        if (i < counts[c]) target[i] = static_cast<T>(values[i]);
      }
    }
  }
}

}  // namespace

cudaError_t launch_dequantize(const DequantizeProblem& p, cudaStream_t stream) {
  const int64_t chunks = ceil_div(p.k, kChunkSize), blocks = ceil_div(p.n * chunks, kThreads * kChunks);
  return with_type(p.a_type, [&](auto type) {
    using T = decltype(type);
    return launch(p.k % kChunkSize ? dequantize<T, false> : dequantize<T, true>, blocks, kThreads, stream, p,
                  Divider(chunks));
  });
}

}  // namespace nvfp4
