// From float32 sums to y: the row scale and the bias in float32, then one rounding.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "kernels/problem.h"

namespace nvfp4 {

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
  auto prefetch = [](const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); };
  if (column >= problem.n) return;
  prefetch(problem.row_scales + group * problem.n + column);
  if (problem.bias) prefetch(static_cast<const char*>(problem.bias) + int64_t{column} * size_of(problem.bias_type));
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

__device__ __forceinline__ void store_result(const MatmulProblem& problem, int64_t index, float value) {
  if (problem.y_type == DType::kF32) {
    static_cast<float*>(problem.y)[index] = value;
  } else {
    static_cast<uint16_t*>(problem.y)[index] = round_pair(problem.y_type, value, 0.f);
  }
}

}  // namespace nvfp4
