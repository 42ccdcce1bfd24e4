// Loads and stores of the three float types, at any address, in scalar code that compilers vectorize.
//
// XLA's threads flush subnormals to zero. So no conversion here passes through a float32 subnormal, and those
// of float16, which are ordinary float32 values, come out right.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/common/portable.h"

namespace nvfp4::cpu {

template <class T>
inline T load(const void* array, int64_t index = 0) {
  T value;
  memcpy(&value, static_cast<const char*>(array) + index * sizeof value, sizeof value);
  return value;
}

template <class T>
inline void store(void* array, int64_t index, T value) {
  memcpy(static_cast<char*>(array) + index * sizeof value, &value, sizeof value);
}

// Compilers do not vectorize a conditional expression that has floating-point arithmetic in one arm.
inline uint32_t select(bool condition, uint32_t yes, uint32_t no) {
  return no ^ ((yes ^ no) & -uint32_t{condition});
}

inline float from_float16(uint32_t half) {
  const int32_t magnitude = half & 0x7FFF;
  const uint32_t normal = (magnitude << 13) + select(magnitude >= 0x7C00, 224 << 23, 112 << 23);
  const uint32_t subnormal = bit_cast<uint32_t>(float(magnitude) * 0x1p-24f);
  return bit_cast<float>((half & 0x8000) << 16 | select(magnitude < 0x400, subnormal, normal));
}

// Both roundings are to nearest even.

inline uint16_t to_float16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7FFFFFFF;
  const uint32_t normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  // The last place of a sum with 0.5 is 2^-24, as is that of a float16 subnormal.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - (126 << 23);
  const uint32_t finite = select(magnitude < 113 << 23, subnormal, normal);
  const uint32_t too_large = select(magnitude > 0x7F800000, 0x7E00, 0x7C00);
  return (bits >> 16 & 0x8000) | select(magnitude < 143 << 23, finite, too_large);
}

inline uint16_t to_bfloat16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  return select((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

// Reads `count` elements from `first` on, as float32.
[[gnu::always_inline]] inline void load_floats(const void* array, DType type, int64_t first, int count,
                                               float* __restrict values) {
  if (type == DType::kF32) {
    for (int i = 0; i < count; ++i) values[i] = load<float>(array, first + i);
  } else if (type == DType::kBF16) {
    for (int i = 0; i < count; ++i)
      values[i] = bit_cast<float>(uint32_t{load<uint16_t>(array, first + i)} << 16);
  } else {
    for (int i = 0; i < count; ++i) values[i] = from_float16(load<uint16_t>(array, first + i));
  }
}

// Rounds `count` values, and writes them from element `first` on.
[[gnu::always_inline]] inline void store_floats(void* array, DType type, int64_t first, int count,
                                                const float* __restrict values) {
  if (type == DType::kF32) {
    for (int i = 0; i < count; ++i) store(array, first + i, values[i]);
  } else if (type == DType::kBF16) {
    for (int i = 0; i < count; ++i) store(array, first + i, to_bfloat16(values[i]));
  } else {
    for (int i = 0; i < count; ++i) store(array, first + i, to_float16(values[i]));
  }
}

// Rounds `count` values to the type, and leaves them as float32.
[[gnu::always_inline]] inline void round_floats(DType type, int count, float* values) {
  if (type == DType::kBF16) {
    for (int i = 0; i < count; ++i) values[i] = bit_cast<float>(uint32_t{to_bfloat16(values[i])} << 16);
  } else if (type == DType::kF16) {
    for (int i = 0; i < count; ++i) values[i] = from_float16(to_float16(values[i]));
  }
}

}  // namespace nvfp4::cpu
