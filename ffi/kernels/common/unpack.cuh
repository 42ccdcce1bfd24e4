// Turns packed E2M1 codes and E4M3 scales into the 16-bit operands of a tensor core, exactly.
//
// A code's three magnitude bits, put at the bottom of a 16-bit float's exponent and the top of its mantissa,
// read as the code's value times a power of two, subnormals included. One multiplication by the block scale
// then gives code x scale / kUnit with no rounding. The work is to move the bits, and it is what bounds these
// kernels, so shifts are written as multiplications: those run beside the masks, on another pipe.
//
// Scale bytes must have their sign bit clear, and 0x7F reads as 480.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "kernels/common/portable.h"
#include "kernels/ptx/sm80.cuh"

namespace nvfp4 {

// Picks four bytes of (a, b). A selector nibble with its top bit set gives the chosen byte's sign, 8 times.
__device__ __forceinline__ uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector) {
  uint32_t picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(a), "r"(b), "r"(selector));
  return picked;
}

// Puts eight 16-bit values of x in the order of Unpack::strided: out[i] = values (i, i + 4).
__device__ __forceinline__ void interleave(uint4 values, uint32_t (&out)[4]) {
  out[0] = permute_bytes(values.x, values.z, 0x5410), out[1] = permute_bytes(values.x, values.z, 0x7632);
  out[2] = permute_bytes(values.y, values.w, 0x5410), out[3] = permute_bytes(values.y, values.w, 0x7632);
}

template <class T>
struct Unpack;

template <>
struct Unpack<__nv_bfloat16> {
  using Pair = __nv_bfloat162;
  static constexpr float kUnit = 256.f;  // Codes read as 2^-126 of their value, and scales are given 2^118.
  static constexpr uint32_t kCodeBits = 0x81C081C0;

  // `bytes` has a scale byte at the bottom of each half. They read as 2^-120 of their value.
  static __device__ __forceinline__ Pair scales(uint32_t bytes) {
    const Pair two_to_119 = bit_cast<Pair>(0x7B007B00u);
    return __hmul2(__hmul2(bit_cast<Pair>(bytes << 4), two_to_119), two_to_119);
  }

  // out[i] = codes (i, i + 4) of `word`. A product holds two copies of a code: one lends its magnitude and
  // the other its sign. The last code needs only a shift, since its sign already fills the byte above it.
  static __device__ __forceinline__ void strided(uint32_t word, uint32_t (&out)[4]) {
    const uint32_t odd_bytes = permute_bytes(word, 0, 0xB391);
    out[0] = (word & 0x000F000F) * 0x1040 & kCodeBits;
    out[1] = (word & 0x00F000F0) * 0x0104 & kCodeBits;
    out[2] = (odd_bytes & 0x000F000F) * 0x1040 & kCodeBits;
    out[3] = odd_bytes << 2 & kCodeBits;
  }

  static __device__ uint32_t selector(uint32_t byte) { return byte * 0x1111; }

  // out[i] = the two codes in the selected byte of words[i]. Of two copies of the byte, one keeps its low
  // code and one its high code. The product moves both to their places, and the sum carries their signs to
  // the top.
  static __device__ __forceinline__ void adjacent(uint4 words, uint32_t selector, uint32_t (&out)[4]) {
    const uint32_t w[4] = {words.x, words.y, words.z, words.w};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      out[i] = ((permute_bytes(w[i], 0, selector) & 0x00F0000F) * 0x44 + 0x60007E00) & kCodeBits;
  }
};

template <>
struct Unpack<__half> {
  using Pair = __half2;
  static constexpr float kUnit = 128.f;  // Codes read as 2^-14 of their value, and scales are given 2^7.
  static constexpr uint32_t kCodeBits = 0x8E008E00;

  // `bytes` has a scale byte at the bottom of each half. They read as 2^-8 of their value.
  static __device__ __forceinline__ Pair scales(uint32_t bytes) {
    return __hmul2(bit_cast<Pair>(bytes << 7), bit_cast<Pair>(0x78007800u));
  }

  // out[i] = codes (i, i + 4) of `word`. A code fits in a float16's high byte, so four move at once: to bits
  // 1 to 4 of their bytes, from where a sum carries the signs to bit 7.
  static __device__ __forceinline__ void strided(uint32_t word, uint32_t (&out)[4]) {
    const uint32_t even = opaque((word & 0x0F0F0F0F) * 2 + 0x70707070);
    const uint32_t odd = opaque(((word & 0xF0F0F0F0) >> 3) + 0x70707070);
    out[0] = even << 8 & kCodeBits, out[2] = even & kCodeBits;
    out[1] = odd << 8 & kCodeBits, out[3] = odd & kCodeBits;
  }

  static __device__ uint32_t selector(uint32_t byte) { return byte * 0x11 + 0x40; }

  // out[i] = the two codes in the selected byte of words[i].
  static __device__ __forceinline__ void adjacent(uint4 words, uint32_t selector, uint32_t (&out)[4]) {
    const uint32_t word = permute_bytes(permute_bytes(words.x, words.y, selector),
                                        permute_bytes(words.z, words.w, selector), 0x5410);
    const uint32_t even = (word & 0x0F0F0F0F) * 2 + 0x70707070, odd = ((word & 0xF0F0F0F0) >> 3) + 0x70707070;
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const uint32_t both = permute_bytes(even, odd, 0x5410 + i * 0x1111);
      out[i] = both << 8 & kCodeBits;
      out[i + 1] = both & kCodeBits;
    }
  }
};

// Two unpacked codes times the low (half = 0) or high scale of a pair. The choice costs no instruction.
template <class Pair>
__device__ __forceinline__ uint32_t times_scale(uint32_t codes, Pair scales, int half) {
  const auto scale = half ? scales.y : scales.x;
  return bit_cast<uint32_t>(__hmul2(bit_cast<Pair>(codes), Pair(scale, scale)));
}

}  // namespace nvfp4
