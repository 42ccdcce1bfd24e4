// What scalar code needs to build for both the GPU and the host.
#pragma once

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

template <class To, class From>
NVFP4_INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

}  // namespace nvfp4
