// Scalar helpers that build for both the GPU and the host.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define NVFP4_INLINE __host__ __device__ __forceinline__
#else
#define NVFP4_INLINE inline
#endif
#ifdef __CUDA_ARCH__
#define NVFP4_UNROLL _Pragma("unroll")
#else
#define NVFP4_UNROLL
#endif

namespace nvfp4 {

enum class DType : int { kBF16, kF16, kF32 };

constexpr int size_of(DType type) { return type == DType::kF32 ? 4 : 2; }

template <class To, class From>
NVFP4_INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

// The result has the type of `a`.
template <class T, class Divisor>
constexpr T ceil_div(T a, Divisor b) {
  return (a + T(b) - 1) / T(b);
}

// `bytes` is a power of two. A null pointer is aligned.
NVFP4_INLINE bool is_aligned(const void* address, unsigned bytes) {
  return (reinterpret_cast<uintptr_t>(address) & (bytes - 1)) == 0;
}

}  // namespace nvfp4
