// PTX from SM80 on: shared memory by address, loads and asynchronous copies, and the warp's MMA.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace nvfp4 {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ uint32_t thread_index() {
  return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

// The same value in every lane, in a way that the compiler can see: it then lives in a uniform register.
__device__ __forceinline__ int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// Hides where a value came from. The compiler then keeps it, and does not derive it again inside a loop.
template <class T>
__device__ __forceinline__ T opaque(T value) {
  asm("" : "+r"(value));
  return value;
}

template <class T>
__device__ __forceinline__ T& shared_at(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// Reads 16 bytes that nothing will read again, and has L2 fetch their whole line. Keeps `to` unless `inside`.
__device__ __forceinline__ void load_streaming(uint4& to, const void* from, bool inside) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, "
      "%3}, [%4];}"
      : "+r"(to.x), "+r"(to.y), "+r"(to.z), "+r"(to.w)
      : "l"(from), "r"(uint32_t{inside}));
}

// The same for two bytes, whose neighbours other warps will read.
__device__ __forceinline__ void load_two_bytes(uint32_t& to, const void* from, bool inside) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.L2::128B.u16 %0, [%1];}"
               : "+r"(to)
               : "l"(from), "r"(uint32_t{inside}));
}

// Copies 16 or 4 bytes to shared memory, or writes zeros there and reads nothing if `inside` is false.
template <int kBytes>
__device__ __forceinline__ void copy_async(uint32_t to, const void* from, bool inside) {
  if constexpr (kBytes == 16) {
    asm volatile(
        "{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}" ::"r"(to),
        "l"(from), "r"(uint32_t{inside})
        : "memory");
  } else {
    asm volatile(
        "{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, p;}" ::"r"(to),
        "l"(from), "r"(uint32_t{inside})
        : "memory");
  }
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's latest commits are unfinished.
template <int kPending>
__device__ __forceinline__ void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
__device__ __forceinline__ float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// acc[16 x 8] += a[16 x 16] * b[16 x 8]
template <class T>
__device__ __forceinline__ void mma_sync(float4& acc, uint4 a, uint32_t b0, uint32_t b1) {
#define NVFP4_MMA(TYPE)                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(acc.x), "+f"(acc.y), "+f"(acc.z), "+f"(acc.w)                   \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    NVFP4_MMA("f16");
  } else {
    NVFP4_MMA("bf16");
  }
#undef NVFP4_MMA
}

}  // namespace nvfp4
