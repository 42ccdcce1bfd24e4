// Reading and writing the three float types, and grids of any size, for the kernels that run on CUDA cores.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <climits>
#include <type_traits>

#include "kernels/codec.h"
#include "kernels/problem.h"

namespace nvfp4::elements {

// Returns f(T{}) for the C++ type T of `type`.
template <typename F>
auto with_type(DType type, F f) {
  return type == DType::kBF16 ? f(__nv_bfloat16{}) : type == DType::kF16 ? f(__half{}) : f(float{});
}

template <typename T>
constexpr float kLargest = std::is_same_v<T, float>    ? FLT_MAX
                           : std::is_same_v<T, __half> ? 65504.f
                                                       : 0x1.FEp127f;

// Elements that move in one instruction, or in several of 16 bytes.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T at[kCount];
};

// Reads kCount elements from an address that is aligned for them.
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

// Rounds and writes kCount elements to an address that is aligned for them.
template <typename T, int kCount>
__device__ __forceinline__ void store_aligned(T* target, const float (&x)[kCount]) {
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
  *reinterpret_cast<decltype(words)*>(target) = words;
}

// Reads up to kCount elements, of which `available` exist, from any address. The rest are zeros.
template <typename T, int kCount>
__device__ __forceinline__ void load_partial(const T* source, int available, float (&x)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) x[i] = i < available ? static_cast<float>(source[i]) : 0.0f;
}

template <typename T, int kCount>
__device__ __forceinline__ void store_partial(T* target, int available, const float (&x)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i < available) target[i] = static_cast<T>(x[i]);
  }
}

// One element of a type that is known only at run time.
__device__ __forceinline__ float load_element(const void* array, DType type, int64_t i) {
  if (type == DType::kBF16) return static_cast<const __nv_bfloat16*>(array)[i];
  if (type == DType::kF16) return static_cast<const __half*>(array)[i];
  return static_cast<const float*>(array)[i];
}

__device__ __forceinline__ void store_element(void* array, DType type, int64_t i, float value) {
  if (type == DType::kBF16) static_cast<__nv_bfloat16*>(array)[i] = value;
  if (type == DType::kF16) static_cast<__half*>(array)[i] = value;
  if (type == DType::kF32) static_cast<float*>(array)[i] = value;
}

// Reads a word of packed codes. Unless it is kWhole and aligned, only `available` codes (an even number)
// exist, and the rest are code 0.
template <typename Word, bool kWhole>
__device__ __forceinline__ Word load_codes(const uint8_t* source, int available) {
  if (kWhole) return __ldg(reinterpret_cast<const Word*>(source));
  Word word = 0;
#pragma unroll
  for (int i = 0; i < sizeof(Word); ++i) word |= 2 * i < available ? Word{source[i]} << 8 * i : 0;
  return word;
}

__host__ __device__ constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Divides by a row's length with one multiplication. Exact while index x divisor < 2^64, which no array that
// fits in memory comes near.
class Divider {
 public:
  explicit Divider(uint32_t divisor) : divisor_(divisor), multiplier_(UINT64_MAX / divisor) {}

  __host__ __device__ uint32_t divisor() const { return divisor_; }
  __device__ int64_t quotient(uint64_t index) const { return __umul64hi(index + 1, multiplier_); }

 private:
  uint32_t divisor_;
  uint64_t multiplier_;
};

// Every grid is one-dimensional, since only that dimension goes beyond 65,535 blocks.
template <typename... Parameters, typename... Arguments>
cudaError_t launch(void (*kernel)(Parameters...), int64_t blocks, int threads, cudaStream_t stream,
                   Arguments... arguments) {
  if (blocks > INT_MAX) return cudaErrorInvalidConfiguration;
  cudaLaunchConfig_t config{};
  config.gridDim = static_cast<unsigned>(blocks);
  config.blockDim = threads;
  config.stream = stream;
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace nvfp4::elements
