// Loads and stores runs of the three float types, for the kernels that run on CUDA cores.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cfloat>
#include <type_traits>

#include "kernels/common/portable.h"
#include "kernels/common/unaligned.cuh"

namespace nvfp4::elements {

template <typename T>
constexpr float kLargest = std::is_same_v<T, float>    ? FLT_MAX
                           : std::is_same_v<T, __half> ? 65504.f
                                                       : 0x1.FEp127f;

// Elements that move in one instruction, or in several of 16 bytes.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T at[kCount];
};

// Loads kCount elements from an address that is aligned for them.
template <typename T, int kCount>
__device__ __forceinline__ void load_aligned(const T* source, float (&x)[kCount]) {
  const auto words = *reinterpret_cast<const Vector<uint32_t, kCount * sizeof(T) / 4>*>(source);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const uint32_t word = words.at[i * sizeof(T) / 4];
    if constexpr (std::is_same_v<T, __half>) {
      x[i] = __half2float(__ushort_as_half(i % 2 ? word >> 16 : word));
    } else {
      x[i] = __uint_as_float(sizeof(T) == 4 ? word : i % 2 ? word & 0xFFFF0000 : word << 16);
    }
  }
}

// Rounds and stores kCount elements to an address that is aligned for them.
template <typename T, int kCount>
__device__ __forceinline__ void store_aligned(T* destination, const float (&x)[kCount]) {
  Vector<uint32_t, kCount * sizeof(T) / 4> words;
#pragma unroll
  for (int i = 0; i < kCount * sizeof(T) / 4; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      words.at[i] = __float_as_uint(x[i]);
    } else if constexpr (std::is_same_v<T, __half>) {
      words.at[i] = bit_cast<uint32_t>(__floats2half2_rn(x[2 * i], x[2 * i + 1]));
    } else {
      words.at[i] = bit_cast<uint32_t>(__floats2bfloat162_rn(x[2 * i], x[2 * i + 1]));
    }
  }
  *reinterpret_cast<decltype(words)*>(destination) = words;
}

// Loads up to kCount elements, of which `available` exist, from any address. The rest are zeros.
template <typename T, int kCount>
__device__ __forceinline__ void load_partial(const T* source, int available, float (&x)[kCount]) {
  auto load = [&](auto aligned) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      x[i] = i < available ? static_cast<float>(load_global<T, aligned.value>(source + i)) : 0.0f;
    }
  };
  is_aligned(source, sizeof(T)) ? load(std::true_type{}) : load(std::false_type{});
}

// Rounds and stores the first `available` of kCount elements, at any address.
template <typename T, int kCount>
__device__ __forceinline__ void store_partial(T* destination, int available, const float (&x)[kCount]) {
  auto store = [&](auto aligned) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < available) store_global<aligned.value>(destination + i, static_cast<T>(x[i]));
    }
  };
  is_aligned(destination, sizeof(T)) ? store(std::true_type{}) : store(std::false_type{});
}

// Loads a word of packed codes. Unless kVectorized, the address may be any, only `available` codes (an even
// number) exist, and the rest are code 0.
template <typename Word, bool kVectorized>
__device__ __forceinline__ Word load_codes(const uint8_t* source, int available) {
  if (kVectorized) return __ldg(reinterpret_cast<const Word*>(source));
  Word word = 0;
#pragma unroll
  for (int i = 0; i < sizeof(Word); ++i) word |= 2 * i < available ? Word{source[i]} << 8 * i : 0;
  return word;
}

// Divides by a row's length with one multiplication. Exact while index x divisor < 2^64, which no array that
// fits in memory comes near.
class FastDivider {
 public:
  explicit FastDivider(uint32_t divisor) : divisor_(divisor), multiplier_(UINT64_MAX / divisor) {}

  __host__ __device__ uint32_t divisor() const { return divisor_; }
  __device__ int64_t quotient(uint64_t index) const { return __umul64hi(index + 1, multiplier_); }

 private:
  uint32_t divisor_;
  uint64_t multiplier_;
};

}  // namespace nvfp4::elements
