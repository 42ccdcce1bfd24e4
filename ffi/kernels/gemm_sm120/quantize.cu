// Quantizes activations for the SM120 GEMM, with their scales written straight into its layout.
//
// A thread block owns a row, and a thread every blockDim.x-th block of 16 in it. A row that needs its own
// scale is read twice, the second time from cache. The grid and the loop run on over the layout's padding,
// which they fill with zeros.
#include <algorithm>

#include "kernels/codec/block.h"
#include "kernels/common/elements.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/gemm_sm120/swizzle.h"

namespace nvfp4::sm120 {
namespace {

using codec::kBlockSize;

constexpr int kMaxThreads = 256;

// The largest magnitude that any thread of the block holds. Compared as integers, NaN wins.
__device__ float largest_in_thread_block(float own) {
  __shared__ uint32_t of_warp[kMaxThreads / 32];
  const uint32_t in_warp = __reduce_max_sync(~0u, codec::to_bits(own));
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = in_warp;
  __syncthreads();
  return codec::from_bits(__reduce_max_sync(~0u, of_warp[threadIdx.x % 32 % (blockDim.x / 32)]));
}

// In all that follows, kAligned says that every operand is aligned.
template <bool kAligned, typename T>
__device__ __forceinline__ void load_block(const T* row, int block, float (&x)[kBlockSize]) {
  if constexpr (kAligned) {
    elements::load_aligned(row + block * kBlockSize, x);
  } else {
    elements::load_partial(row + block * kBlockSize, kBlockSize, x);
  }
}

// As second_level_scale in the specification: the largest magnitude gets code 6 and block scale 448.
template <bool kAligned, typename T>
__device__ float own_scale(const T* row, int blocks) {
  float largest = 0;
  for (int block = threadIdx.x; block < blocks; block += blockDim.x) {
    float x[kBlockSize];
    load_block<kAligned>(row, block, x);
    largest = codec::larger_magnitude(largest, codec::largest_magnitude(x));
  }
  largest = largest_in_thread_block(largest);
  return largest == 0 ? 1.0f : fmaxf(codec::divide(largest, 6 * 448), FLT_MIN);
}

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kMaxThreads) quantize_rows_kernel(const QuantizeRowsProblem p) {
  const int row = blockIdx.x, blocks = p.k / kBlockSize;
  const int first_padding = row < p.m ? blocks : 0;
  for (int block = first_padding + threadIdx.x; block < padded_blocks(blocks); block += blockDim.x) {
    p.swizzled[swizzled_offset(row, block, blocks)] = 0;
  }
  if (row >= p.m) return;

  const T* values = static_cast<const T*>(p.x) + int64_t{row} * p.k;
  uint64_t* codes = reinterpret_cast<uint64_t*>(p.codes) + int64_t{row} * blocks;
  const float scale = p.given_scales ? load_global<float, kAligned>(p.given_scales + row * p.given_stride)
                                     : own_scale<kAligned>(values, blocks);
  bool usable = scale >= FLT_MIN && scale <= FLT_MAX;
  for (int block = threadIdx.x; block < blocks; block += blockDim.x) {
    float x[kBlockSize];
    load_block<kAligned>(values, block, x);
    const codec::Block quantized = codec::quantize_block</*kMse=*/false>(x, scale, elements::kLargest<T>);
    store_global<kAligned>(codes + block, quantized.codes);
    p.swizzled[swizzled_offset(row, block, blocks)] = quantized.scale;
    usable &= quantized.finite;
  }
  usable = __syncthreads_and(usable);
  if (threadIdx.x == 0) store_global<kAligned>(p.row_scales + row, usable ? scale : NAN);
}

}  // namespace

cudaError_t load_quantize_rows() { return load_listed_kernels(); }

cudaError_t launch_quantize_rows(const QuantizeRowsProblem& p, cudaStream_t stream) {
  const int threads = std::min(kMaxThreads, 32 * ceil_div(p.k / kBlockSize, 32));
  const bool aligned = is_aligned(p.x, 16) && is_aligned(p.codes, 8) && is_aligned(p.given_scales, 4) &&
                       is_aligned(p.row_scales, 4);
  return with_type(p.x_type, [&](auto element) {
    using T = decltype(element);
    return launch_1d(
        aligned ? preloaded<quantize_rows_kernel<T, true>>() : preloaded<quantize_rows_kernel<T, false>>(),
        padded_rows(p.m), threads, stream, p);
  });
}

}  // namespace nvfp4::sm120
