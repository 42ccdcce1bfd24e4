// E4M3 to bfloat16 or float16, exactly, two values at a time.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace nvfp4 {

// For `widen`: picks bytes 2 pair and 2 pair + 1 of a word, each under eight copies of its sign.
__device__ __forceinline__ constexpr uint32_t pair_selector(int pair) { return pair ? 0xB3A2 : 0x9180; }

// With its bits moved to the low end of T's exponent, a value is too small by the difference of the biases,
// a subnormal one too.
template <class T>
__device__ __forceinline__ uint32_t widen(uint32_t word, uint32_t selector) {
  uint32_t extended, result;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(word), "r"(selector));
  if constexpr (std::is_same_v<T, __half>) {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(extended << 7 & 0xBF80BF80), "r"(0x5C005C00));  // 2^8
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;"  // 2^120. SM80 has no multiplication alone.
        : "=r"(result)
        : "r"(extended << 4 & 0x87F087F0), "r"(0x7B807B80), "r"(0x80008000));
  }
  return result;
}

}  // namespace nvfp4
