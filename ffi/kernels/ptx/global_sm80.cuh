// Global memory: accesses under a predicate, which the compiler would turn into branches, and flags between
// blocks.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace nvfp4 {

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Keeps `to` unless `active`.
__device__ __forceinline__ void load_if(uint32_t& to, const void* from, bool active) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u32 %0, [%1];}"
               : "+r"(to)
               : "l"(from), "r"(uint32_t{active}));
}

__device__ __forceinline__ void store_if(void* to, uint32_t v, bool active) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u32 [%0], %1;}" ::"l"(to), "r"(v),
               "r"(uint32_t{active}));
}

__device__ __forceinline__ void store_if(void* to, float2 v, bool active) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.v2.f32 [%0], {%1, %2};}" ::"l"(to),
               "f"(v.x), "f"(v.y), "r"(uint32_t{active}));
}

// Whoever acquires this value sees the writes that came before it.
__device__ __forceinline__ void store_release(uint64_t* to, uint64_t v) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(v) : "memory");
}

__device__ __forceinline__ uint64_t load_acquire(const uint64_t* from) {
  uint64_t v;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(v) : "l"(from) : "memory");
  return v;
}

}  // namespace nvfp4
