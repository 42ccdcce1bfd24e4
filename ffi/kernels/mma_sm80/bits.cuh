// Loads an element of any float type in two steps, so that nothing waits for it until its value is needed.
#pragma once

#include "kernels/common/epilogue.h"

namespace nvfp4 {

template <bool kAligned>
__device__ __forceinline__ uint32_t load_bits(const OptionalOperand& operand, uint64_t index) {
  if (operand.type == DType::kF32)
    return load_global<uint32_t, kAligned>(static_cast<const uint32_t*>(operand.data) + index);
  return load_global<uint16_t, kAligned>(static_cast<const uint16_t*>(operand.data) + index);
}

__device__ __forceinline__ float float_of(DType type, uint32_t bits) {
  if (type == DType::kF16) return __half2float(__ushort_as_half(bits));
  return __uint_as_float(bits << (type == DType::kBF16 ? 16 : 0));
}

}  // namespace nvfp4
