// Quantizes activations for the SM120 GEMM, with their scales written straight into its layout.
//
// A thread block owns a row, and a thread every blockDim.x-th block of 16 in it. A row that needs its own
// scale is read twice, the second time from cache. The grid and the loop run on over the layout's padding,
// which they fill with zeros.
#include <algorithm>

#include "kernels/codec.h"
#include "kernels/elements.cuh"
#include "kernels/swizzle_sm120.h"

namespace nvfp4::sm120 {
namespace {

using codec::kBlockSize;

constexpr int kMaxThreads = 256;

// The largest magnitude that any thread of the block holds. Compared as integers, NaN wins.
__device__ float largest_in_thread_block(float mine) {
  __shared__ uint32_t of_warp[kMaxThreads / 32];
  const uint32_t in_warp = __reduce_max_sync(~0u, codec::to_bits(mine));
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = in_warp;
  __syncthreads();
  return codec::from_bits(__reduce_max_sync(~0u, of_warp[threadIdx.x % 32 % (blockDim.x / 32)]));
}

// As second_level_scale in the specification: the largest magnitude gets code 6 and block scale 448.
template <typename T>
__device__ float own_scale(const T* row, int blocks) {
  float largest = 0;
  for (int block = threadIdx.x; block < blocks; block += blockDim.x) {
    float x[kBlockSize];
    elements::load_aligned(row + block * kBlockSize, x);
    largest = codec::larger_magnitude(largest, codec::largest_magnitude(x));
  }
  largest = largest_in_thread_block(largest);
  return largest == 0 ? 1.0f : fmaxf(codec::divide(largest, 6 * 448), FLT_MIN);
}

template <typename T>
__global__ void __launch_bounds__(kMaxThreads) quantize_rows_kernel(const QuantizeRowsProblem p) {
  const int row = blockIdx.x, blocks = p.k / kBlockSize;
  const int first_padding = row < p.m ? blocks : 0;
  for (int block = first_padding + threadIdx.x; block < padded_blocks(blocks); block += blockDim.x) {
    p.swizzled[swizzled_offset(row, block, blocks)] = 0;
  }
  if (row >= p.m) return;

  const T* values = static_cast<const T*>(p.x) + int64_t{row} * p.k;
  uint64_t* codes = reinterpret_cast<uint64_t*>(p.codes) + int64_t{row} * blocks;
  const float scale = p.given_scales ? p.given_scales[row * p.given_stride] : own_scale(values, blocks);
  bool usable = scale >= FLT_MIN && scale <= FLT_MAX;
  for (int block = threadIdx.x; block < blocks; block += blockDim.x) {
    float x[kBlockSize];
    elements::load_aligned(values + block * kBlockSize, x);
    const codec::Block quantized = codec::quantize_block</*kMse=*/false>(x, scale, elements::kLargest<T>);
    codes[block] = quantized.codes;
    p.swizzled[swizzled_offset(row, block, blocks)] = quantized.scale;
    usable &= quantized.finite;
  }
  usable = __syncthreads_and(usable);
  if (threadIdx.x == 0) p.row_scales[row] = usable ? scale : NAN;
}

}  // namespace

cudaError_t quantize_rows(const QuantizeRowsProblem& problem, cudaStream_t stream) {
  const int threads = std::min<int>(kMaxThreads, 32 * elements::ceil_div(problem.k / kBlockSize, 32));
  return elements::with_type(problem.x_type, [&](auto element) {
    return elements::launch(quantize_rows_kernel<decltype(element)>, padded_rows(problem.m), threads, stream,
                            problem);
  });
}

}  // namespace nvfp4::sm120
