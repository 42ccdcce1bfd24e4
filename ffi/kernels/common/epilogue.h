// The epilogue of every matmul kernel: y = round(accumulator * row_scale + bias), in float32.
//
// jax_nvfp4/_format/epilogue.py is its specification. The first half of this file also builds without CUDA.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/common/portable.h"

namespace nvfp4 {

struct OptionalOperand {
  const void* data;  // Null where the call has none.
  DType type;

  bool has_aligned_elements() const { return is_aligned(data, size_of(type)); }
};

// The values are those of the custom calls' `activation` attribute.
enum class Activation : int { kNone, kSilu, kGelu, kGeluTanh };

// GELU's tanh form is g * sigmoid(linear g + cubic g^3), which keeps its precision far below zero.
constexpr float kGeluLinear = 1.59576912f, kGeluCubic = 0.07135482f;

struct Epilogue {
  const float* row_scales;  // [groups, n]: the weight's second-level scales
  OptionalOperand bias;     // [groups, n]
  void* y;                  // [m, n]
  DType y_type;

  bool has_aligned_elements() const {
    return is_aligned(row_scales, sizeof(float)) && is_aligned(y, size_of(y_type)) &&
           bias.has_aligned_elements();
  }
};

// The epilogue's operands for one n, which all rows of y share.
struct alignas(8) ColumnOperands {
  float scale, bias;

  NVFP4_INLINE float apply(float accumulator) const { return fmaf(accumulator, scale, bias); }
};

}  // namespace nvfp4

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/common/unaligned.cuh"

namespace nvfp4 {

// In all that follows, kAligned is Epilogue::has_aligned_elements, and `index` is group * n + the column.

// Issues the loads of ColumnOperands. Nothing waits for them until `get`.
template <bool kAligned>
class ColumnLoad {
 public:
  // Loads nothing unless the column is `inside` the matrix.
  __device__ ColumnLoad(const Epilogue& epilogue, int64_t index, bool inside) {
    if (!inside) return;
    scale_ = load_global<float, kAligned>(epilogue.row_scales + index);
    const void* bias = epilogue.bias.data;
    if (!bias) return;
    if (epilogue.bias.type == DType::kF32) {
      bias_ = load_global<uint32_t, kAligned>(static_cast<const uint32_t*>(bias) + index);
    } else {
      bias_ = load_global<uint16_t, kAligned>(static_cast<const uint16_t*>(bias) + index);
    }
  }

  __device__ ColumnOperands get(const Epilogue& epilogue) const {
    if (epilogue.bias.type == DType::kF16) return {scale_, __half2float(__ushort_as_half(bias_))};
    return {scale_, __uint_as_float(epilogue.bias.type == DType::kBF16 ? bias_ << 16 : bias_)};
  }

 private:
  float scale_ = 0;
  uint32_t bias_ = 0;
};

// Element `index` of an operand that the call has, as float32.
template <bool kAligned>
__device__ __forceinline__ float load_float(const OptionalOperand& operand, int64_t index) {
  if (operand.type == DType::kF32)
    return load_global<float, kAligned>(static_cast<const float*>(operand.data) + index);
  const uint16_t bits = load_global<uint16_t, kAligned>(static_cast<const uint16_t*>(operand.data) + index);
  return operand.type == DType::kF16 ? __half2float(__ushort_as_half(bits)) : __uint_as_float(bits << 16);
}

__device__ __forceinline__ float activate(Activation activation, float gate) {
  if (activation == Activation::kGelu) return 0.5f * gate * erfcf(gate * -0.70710678f);
  const float z = activation == Activation::kSilu ? gate : gate * fmaf(gate * gate, kGeluCubic, kGeluLinear);
  return __fdividef(gate, 1 + __expf(-z));
}

// Brings what a ColumnLoad will read into L2, for a kernel that has no registers to hold it meanwhile.
__device__ __forceinline__ void prefetch_column(const Epilogue& epilogue, int64_t index) {
  auto prefetch = [](const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); };
  prefetch(epilogue.row_scales + index);
  if (epilogue.bias.data)
    prefetch(static_cast<const char*>(epilogue.bias.data) + index * size_of(epilogue.bias.type));
}

// Rounds two values to a 16-bit type. The first is the low half.
__device__ __forceinline__ uint32_t round_pair(DType type, float low, float high) {
  if (type == DType::kBF16) return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  return bit_cast<uint32_t>(__floats2half2_rn(low, high));
}

// Rounds two results, and stores the first `count` of them at y[offset] and y[offset + stride].
template <bool kAligned>
__device__ __forceinline__ void store_results(const Epilogue& epilogue, uint64_t offset, uint32_t stride,
                                              int count, float first, float second) {
  if (epilogue.y_type == DType::kF32) {
    float* const y = static_cast<float*>(epilogue.y) + offset;
    if (count > 0) store_global<kAligned>(y, first);
    if (count > 1) store_global<kAligned>(y + stride, second);
  } else {
    uint16_t* const y = static_cast<uint16_t*>(epilogue.y) + offset;
    const uint32_t pair = round_pair(epilogue.y_type, first, second);
    if (count > 0) store_global<kAligned>(y, uint16_t(pair));
    if (count > 1) store_global<kAligned>(y + stride, uint16_t(pair >> 16));
  }
}

// Rounds two adjacent results to the 16-bit kType, and stores them as word `word` of a 4-byte aligned y.
template <DType kType>
__device__ __forceinline__ void store_result_word(const Epilogue& epilogue, uint64_t word, float first,
                                                  float second) {
  static_cast<uint32_t*>(epilogue.y)[word] = round_pair(kType, first, second);
}

}  // namespace nvfp4
#endif
