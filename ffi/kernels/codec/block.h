// One block of 16 values to NVFP4 and back, in scalar code that builds for the GPU and for the host.
//
// It gives the bytes of the specification in jax_nvfp4/_format/specification.py, so every step that decides a
// byte is one correctly rounded float32 operation, or is shown to equal one. As there, subnormal inputs count
// as zero. Never build it with fast-math or flush-to-zero: the decoders pass through subnormals on purpose.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "kernels/common/portable.h"

namespace nvfp4::codec {

constexpr int kBlockSize = 16;
constexpr uint32_t kLargestScaleByte = 0x7E;  // 448

template <typename Integer>
NVFP4_INLINE Integer block_count(Integer k) {
  return ceil_div(k, kBlockSize);
}

NVFP4_INLINE uint32_t to_bits(float value) { return bit_cast<uint32_t>(value); }
NVFP4_INLINE float from_bits(uint32_t bits) { return bit_cast<float>(bits); }

// Adding this to a small positive number rounds it to an integer, ties to even, in the sum's lowest bits.
constexpr float kRounder = 0x1p23f;
constexpr uint32_t kRounderBits = 0x4B000000;

// Both small formats are float32 with fewer bits. Put in its place, a value is only off by a power of two,
// and that holds for their subnormals too.

// Code `i` of the eight in `word`, times 2^-126.
NVFP4_INLINE float decode_value_unscaled(uint32_t word, int i) {
  return from_bits(static_cast<uint32_t>(static_cast<int32_t>(word << (28 - 4 * i)) >> 6) & 0x81C00000);
}
NVFP4_INLINE float decode_value(uint32_t word, int i) { return decode_value_unscaled(word, i) * 0x1p126f; }

// An E4M3 byte. Those that no array may hold give NaN.
NVFP4_INLINE float decode_scale(uint32_t byte) {
  return byte > kLargestScaleByte ? NAN : from_bits(byte << 20) * 0x1p120f;
}

// Clamped to [2^-9, 448], then to nearest even. Even NaN gives a valid byte.
NVFP4_INLINE uint32_t encode_scale(float t) {
  t = fminf(fmaxf(t, 0x1p-9f), 448.0f);
  const uint32_t bits = to_bits(t);
  const uint32_t normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3);
  return t < 0x1p-6f ? to_bits(fmaf(t, 512.0f, kRounder)) - kRounderBits : normal;
}

// kRounderBits + the code nearest to y, for 0 <= y < 7. Ties go to the even code.
//
// As a function of the value, the code is concave: 2y up to 2, y + 2 up to 4, then y/2 + 4. So it is the
// least of three lines, and each line takes one instruction that also rounds.
NVFP4_INLINE uint32_t biased_code(float y) {
  const float low = fminf(fmaf(y, 2.0f, kRounder), fmaf(y, 1.0f, kRounder + 2));
  return to_bits(fminf(low, fmaf(y, 0.5f, kRounder + 4)));
}

// a / b correctly rounded, for a >= 0 and b > 0. Subnormals count as zero.
NVFP4_INLINE float divide(float a, float b) {
  const float quotient = a / b;
  return a < FLT_MIN || quotient < FLT_MIN ? 0.0f : quotient;
}

// max(largest, abs(x)), where NaN wins.
NVFP4_INLINE float larger_magnitude(float largest, float x) {
#if __CUDA_ARCH__ >= 800
  asm("{.reg .f32 a; abs.f32 a, %1; max.NaN.f32 %0, %0, a;}" : "+f"(largest) : "f"(x));
  return largest;
#else
  return to_bits(fabsf(x)) > to_bits(largest) ? fabsf(x) : largest;
#endif
}

NVFP4_INLINE float largest_magnitude(const float (&x)[kBlockSize]) {
  float largest = 0;
  NVFP4_UNROLL
  for (int i = 0; i < kBlockSize; ++i) largest = larger_magnitude(largest, x[i]);
  return largest;
}

NVFP4_INLINE uint32_t absmax_scale(float largest, float row_scale) {
  const float t = divide(largest, 6 * row_scale);
  return encode_scale(t == 0 ? 1.0f : t);
}

// Of the bytes from 2 below `start` to 6 above, the one with the least squared error, among those that round
// nothing past `limit`. A tie goes to `start`, and then to the lower byte.
NVFP4_INLINE uint32_t search_scale(const float (&x)[kBlockSize], float row_scale, uint32_t start,
                                   float limit) {
  float magnitudes[kBlockSize];  // In units of the row scale, squares neither overflow nor vanish.
  NVFP4_UNROLL
  for (int i = 0; i < kBlockSize; ++i) magnitudes[i] = divide(fabsf(x[i]), row_scale);
  const float largest = largest_magnitude(magnitudes);

  uint32_t best = start;
  float least = INFINITY;
  for (int attempt = 0; attempt < 9; ++attempt) {
    const int offset = attempt == 0 ? 0 : attempt < 3 ? attempt - 3 : attempt - 2;
    const uint32_t byte = start + offset;
    if (byte - 1 >= kLargestScaleByte) continue;
    const float scale = decode_scale(byte), reciprocal = 1 / scale;
    const auto rounded = [&](float m) {
      return from_bits(biased_code(fminf(m * reciprocal, 6.0f)) << 22) * 0x1p126f * scale;
    };
    float error = 0;
    NVFP4_UNROLL
    for (int i = 0; i < kBlockSize; ++i) {
      // Cut to 12 significant bits, the square is exact, so no compiler's fused multiply-add changes the sum.
      const float difference = from_bits(to_bits(magnitudes[i] - rounded(magnitudes[i])) & 0xFFFFF000);
      error += difference * difference;
    }
    if (error < least && rounded(largest) * row_scale <= limit) best = byte, least = error;
  }
  return best;
}

// The largest magnitude that, or whose quotient by `step`, is subnormal.
NVFP4_INLINE float negligible(float step) { return from_bits(to_bits(fmaxf(step, 1.0f) * FLT_MIN) - 1); }

// The codes of x / step, the first in the lowest nibble. `largest` is largest_magnitude(x). Overwrites x.
//
// Division costs about ten instructions, but all 16 share the divisor. With r = 1 / step correctly rounded
// and q = x r, the sum q + (x - q step) r in two fused multiply-adds is the correctly rounded quotient
// (Markstein's correction step), provided that nothing overflows or underflows on the way.
NVFP4_INLINE uint64_t encode_values(float (&x)[kBlockSize], float largest, float step) {
  if (!(step >= 0x1p-60f && step <= 0x1p60f && largest <= 6.5f * step)) {
    // Rare under absmax. A power of two brings the step into range, and clamping does the saturation.
    const float factor = step < 1 ? 0x1p60f : step > 0x1p60f ? 0x1p-60f : 1.0f;
    const float zero = negligible(step);
    step *= factor;
    NVFP4_UNROLL
    for (int i = 0; i < kBlockSize; ++i) {
      x[i] = fabsf(x[i]) > zero ? fminf(fmaxf(x[i] * factor, -6 * step), 6 * step) : 0.0f;
    }
  }
  const float reciprocal = 1 / step, zero = negligible(step);
  uint32_t words[2] = {};
  NVFP4_UNROLL
  for (int i = kBlockSize - 1; i >= 0; --i) {
    const float estimate = x[i] * reciprocal;
    const float y = fabsf(fmaf(fmaf(-estimate, step, x[i]), reciprocal, estimate));
    const uint32_t negative = to_bits(x[i] + zero) >> 31;
    words[i / 8] = (words[i / 8] << 1 | negative) * 8 + biased_code(y);
  }
  constexpr uint32_t kBias = kRounderBits * 0x11111111u;  // What eight biased codes added, modulo 2^32.
  return static_cast<uint64_t>(words[1] - kBias) << 32 | (words[0] - kBias);
}

struct Block {
  uint64_t codes;
  uint32_t scale;  // An E4M3 byte.
  bool finite;     // If not, the bytes are valid but mean nothing.
};

// `limit` is the largest finite value of the type that x came from. Overwrites x.
template <bool kMse>
NVFP4_INLINE Block quantize_block(float (&x)[kBlockSize], float row_scale, float limit) {
  const float largest = largest_magnitude(x);
  uint32_t scale = absmax_scale(largest, row_scale);
  if constexpr (kMse) scale = search_scale(x, row_scale, scale, limit);
  return {encode_values(x, largest, decode_scale(scale) * row_scale), scale, largest <= FLT_MAX};
}

}  // namespace nvfp4::codec
