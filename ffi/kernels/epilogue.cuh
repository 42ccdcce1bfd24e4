// From float32 sums to y: the row scale and the bias in float32, then one rounding.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "kernels/problem.h"
#include "kernels/ptx_sm80.cuh"

namespace nvfp4 {

__device__ __forceinline__ float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
__device__ __forceinline__ float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// What one weight row, which is one column of y, does to its sum.
struct alignas(8) Affine {
  float scale, bias;
  __device__ float operator()(float sum) const { return fmaf(sum, scale, bias); }
};

// An Affine on its way from memory. Nothing waits for it until `get`.
class AffineLoad {
 public:
  AffineLoad() = default;

  __device__ AffineLoad(const MatmulProblem& problem, int group, int column) {
    if (column >= problem.n) return;
    scale_ = __ldg(problem.row_scales + group * problem.n + column);
    if (!problem.bias) return;
    if (problem.bias_type == DType::kF32) {
      bias_ = __ldg(static_cast<const uint32_t*>(problem.bias) + column);
    } else {
      bias_ = __ldg(static_cast<const uint16_t*>(problem.bias) + column);
    }
  }

  __device__ Affine get(const MatmulProblem& problem) const {
    if (problem.bias_type == DType::kF16) return {scale_, __half2float(__ushort_as_half(bias_))};
    return {scale_, __uint_as_float(problem.bias_type == DType::kBF16 ? bias_ << 16 : bias_)};
  }

 private:
  float scale_ = 0;
  uint32_t bias_ = 0;
};

// Brings what an AffineLoad will read into L2, where there are no registers to hold it meanwhile.
__device__ __forceinline__ void prefetch_affine(const MatmulProblem& problem, int group, int column) {
  if (column >= problem.n) return;
  prefetch(problem.row_scales + group * problem.n + column);
  if (problem.bias)
    prefetch(static_cast<const char*>(problem.bias) + int64_t{column} * size_of(problem.bias_type));
}

// Rounds two values to a 16-bit type. The first is the low half.
__device__ __forceinline__ uint32_t round_pair(DType type, float low, float high) {
  uint32_t pair;
  if (type == DType::kBF16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Stores the first `count` of two values, `stride` elements apart.
__device__ __forceinline__ void store_results(const MatmulProblem& problem, uint64_t index, uint32_t stride,
                                              int count, float first, float second) {
  if (problem.y_type == DType::kF32) {
    float* const y = static_cast<float*>(problem.y) + index;
    if (count > 0) y[0] = first;
    if (count > 1) y[stride] = second;
  } else {
    uint16_t* const y = static_cast<uint16_t*>(problem.y) + index;
    const uint32_t pair = round_pair(problem.y_type, first, second);
    if (count > 0) y[0] = pair;
    if (count > 1) y[stride] = pair >> 16;
  }
}

}  // namespace nvfp4
