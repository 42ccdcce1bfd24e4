// The quantizer. A thread turns whole blocks of 16 values into bytes with codec.h, in registers.
//
//   input       a thread owns                 a thread block owns     a warp reads at once
//   [n, k]      one block                     256 consecutive blocks  512 consecutive values
//   [k, n]      one block of two columns      128 k x 64 columns      64 consecutive values, in 16 rows
//
// The output is [n, k] either way. A transposed tile passes through shared memory, after it has shrunk to a
// quarter, so that each of its rows is written as 64 consecutive bytes.
#include "kernels/elements.cuh"
#include "kernels/quantize.h"

namespace nvfp4 {
namespace {

using namespace codec;
using namespace elements;

constexpr int kThreads = 256;
constexpr int kTileColumns = 64;
constexpr int kTileBlocks = kThreads / 32;

// Thread blocks per SM. Only plain absmax is bound by memory, and so worth a cap on its registers.
template <bool kMse, bool kWhole>
constexpr int kResident = kMse || !kWhole ? 1 : 4;

template <typename T, bool kMse>
__device__ __forceinline__ Block quantize_in_row(const QuantizeProblem& p, int64_t row,
                                                 float (&x)[kBlockSize]) {
  const Block block = quantize_block<kMse>(x, __ldg(p.given_scales + row), kLargest<T>);
  if (!block.finite) p.row_scales[row] = NAN;  // Several threads may write it, all the same bits.
  return block;
}

// In all that follows, kWhole says that no block is cut short and that every access is aligned.
template <bool kWhole>
__device__ __forceinline__ void store(const QuantizeProblem& p, int64_t row, uint32_t blocks, int block,
                                      uint64_t codes, uint32_t scale) {
  p.block_scales[row * blocks + block] = scale;
  if constexpr (kWhole) {
    reinterpret_cast<uint64_t*>(p.codes)[row * blocks + block] = codes;
  } else {
    const int row_bytes = p.k / 2, end = min(row_bytes, (block + 1) * 8);
#pragma unroll 1
    for (int i = block * 8; i < end; ++i, codes >>= 8) p.codes[row * row_bytes + i] = codes;
  }
}

template <typename T, bool kMse, bool kWhole>
__global__ void __launch_bounds__(kThreads, kResident<kMse, kWhole>)
    quantize_rows(const QuantizeProblem p, const Divider rows) {
  const uint64_t index = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row = rows.quotient(index);
  const int block = index - row * rows.divisor();
  if (row >= p.batch * p.n) return;

  float x[kBlockSize];
  const T* a = static_cast<const T*>(p.a);
  if constexpr (kWhole) {
    load_aligned(a + index * kBlockSize, x);
  } else {
    load_partial(a + row * p.k + block * kBlockSize, p.k - block * kBlockSize, x);
  }
  const Block result = quantize_in_row<T, kMse>(p, row, x);
  store<kWhole>(p, row, rows.divisor(), block, result.codes, result.scale);
}

template <typename T, bool kMse, bool kWhole>
__global__ void __launch_bounds__(kThreads, kResident<kMse, kWhole>)
    quantize_columns(const QuantizeProblem p, const Divider across, const Divider down) {
  // The padding spreads a warp's columns over the banks.
  __shared__ uint64_t codes[kTileColumns][kTileBlocks + 1];
  __shared__ uint8_t scales[kTileColumns][kTileBlocks + 2];

  // Neighbouring thread blocks read neighbouring memory.
  const uint32_t strip = across.quotient(blockIdx.x), matrix = down.quotient(strip);
  const int64_t first_column = int64_t{blockIdx.x - strip * across.divisor()} * kTileColumns;
  const int first_block = (strip - matrix * down.divisor()) * kTileBlocks;
  const int64_t first_row = matrix * p.n + first_column;
  const int columns = min(p.n - first_column, int64_t{kTileColumns});
  const int k = p.k;

  const int column = threadIdx.x % 32 * 2, block = threadIdx.x / 32;
  const int first_k = (first_block + block) * kBlockSize;
  if (column < columns && first_k < k) {
    const T* source =
        static_cast<const T*>(p.a) + (int64_t{matrix} * k + first_k) * p.n + first_column + column;
    float pairs[kBlockSize][2];
    if constexpr (kWhole) {
#pragma unroll
      for (int i = 0; i < kBlockSize; ++i, source += p.n) load_aligned(source, pairs[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kBlockSize; ++i, source += p.n) {
        load_partial(source, first_k + i < k ? columns - column : 0, pairs[i]);
      }
    }
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      if (!kWhole && column + j == columns) break;
      float x[kBlockSize];
#pragma unroll
      for (int i = 0; i < kBlockSize; ++i) x[i] = pairs[i][j];
      const Block result = quantize_in_row<T, kMse>(p, first_row + column + j, x);
      codes[column + j][block] = result.codes;
      scales[column + j][block] = result.scale;
    }
  }
  __syncthreads();

  const int b = threadIdx.x % kTileBlocks;
  if ((first_block + b) * kBlockSize >= k) return;
#pragma unroll
  for (int pass = 0; pass < 2; ++pass) {
    const int c = pass * kTileColumns / 2 + threadIdx.x / kTileBlocks;
    if (c < columns)
      store<kWhole>(p, first_row + c, (k + kBlockSize - 1u) / kBlockSize, first_block + b, codes[c][b],
                    scales[c][b]);
  }
}

template <typename T, bool kMse>
cudaError_t launch_for(const QuantizeProblem& p, cudaStream_t stream) {
  const int64_t blocks = block_count(p.k);
  const bool whole = p.k % kBlockSize == 0;
  if (!p.transposed) {
    return launch(whole ? quantize_rows<T, kMse, true> : quantize_rows<T, kMse, false>,
                  ceil_div(p.batch * p.n * blocks, kThreads), kThreads, stream, p, Divider(blocks));
  }
  const int64_t across = ceil_div(p.n, kTileColumns), down = ceil_div(blocks, kTileBlocks);
  return launch(whole && p.n % 2 == 0 ? quantize_columns<T, kMse, true> : quantize_columns<T, kMse, false>,
                p.batch * down * across, kThreads, stream, p, Divider(across), Divider(down));
}

}  // namespace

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
