// Shared-memory barriers and thread-block clusters, by shared-memory address.
//
// They came with SM90. The mma kernel is also compiled for older GPUs, where no plan has a cluster: there
// these trap.
#pragma once

#include <cstdint>

#if __CUDA_ARCH__ >= 900
#define NVFP4_SM90_ASM(...) asm volatile(__VA_ARGS__)
#else
#define NVFP4_SM90_ASM(...) __trap()
#endif

namespace nvfp4 {

// True in one lane of the warp.
__device__ __forceinline__ bool elect_one() {
  uint32_t result = 0;
  NVFP4_SM90_ASM("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(result));
  return result;
}

// The cluster's own barrier. It orders no memory, as that costs a fence across the whole GPU: data goes
// by `store_async` instead.
__device__ __forceinline__ void cluster_arrive() {
  NVFP4_SM90_ASM("barrier.cluster.arrive.relaxed;" :: : "memory");
}
__device__ __forceinline__ void cluster_wait() { NVFP4_SM90_ASM("barrier.cluster.wait;" :: : "memory"); }

// For a kernel that is launched with `overlaps_previous`, and the one before it. The second may start once
// every block of the first has said so, and its wait ends when the first has finished.
__device__ __forceinline__ void start_next_kernel() { NVFP4_SM90_ASM("griddepcontrol.launch_dependents;"); }
__device__ __forceinline__ void wait_for_previous_kernel() {
  NVFP4_SM90_ASM("griddepcontrol.wait;" :: : "memory");
}

// A barrier for some of a block's threads: `threads` counts those that wait and those that only arrive.
__device__ __forceinline__ void named_barrier_arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}
__device__ __forceinline__ void named_barrier_wait(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// The same place in the shared memory of the cluster's block `rank`.
__device__ __forceinline__ uint32_t map_to_rank(uint32_t address, uint32_t rank) {
  NVFP4_SM90_ASM("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

__device__ __forceinline__ void barrier_init(uint32_t barrier, uint32_t arrivals) {
  NVFP4_SM90_ASM("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Lets TMA and other blocks use the barriers that this thread initialized, after the next synchronization.
__device__ __forceinline__ void fence_barrier_init() {
  NVFP4_SM90_ASM("fence.mbarrier_init.release.cluster;" :: : "memory");
}

// This takes a predicate, since a branch between two wgmmas would make ptxas serialize them.
__device__ __forceinline__ void barrier_arrive(uint32_t barrier, bool active) {
  NVFP4_SM90_ASM(
      "{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(barrier),
      "r"(uint32_t{active}) : "memory");
}

__device__ __forceinline__ void barrier_arrive_many(uint32_t barrier, uint32_t arrivals) {
  NVFP4_SM90_ASM("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Arrives, and makes the phase wait for this many bytes too.
__device__ __forceinline__ void barrier_expect(uint32_t barrier, uint32_t bytes) {
  NVFP4_SM90_ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
                 "r"(bytes) : "memory");
}

enum class Scope { kBlock, kCluster };  // Whose writes a wait makes visible.

// Waits for the end of the phase with this parity. A new barrier counts as past parity 1.
template <Scope kScope = Scope::kBlock>
__device__ __forceinline__ void barrier_wait(uint32_t barrier, uint32_t parity) {
#define NVFP4_WAIT(SCOPE)                                                        \
  NVFP4_SM90_ASM("{.reg .pred p; again: mbarrier.try_wait.parity.acquire." SCOPE \
                 ".shared::cta.b64 p, [%0], %1; @!p bra again;}" ::"r"(barrier), \
                 "r"(parity) : "memory")
  if constexpr (kScope == Scope::kBlock) {
    NVFP4_WAIT("cta");
  } else {
    NVFP4_WAIT("cluster");
  }
#undef NVFP4_WAIT
}

// Writes to a block of the cluster and counts the bytes on that block's barrier. Both come from map_to_rank.
__device__ __forceinline__ void store_async(uint32_t to, float2 v, uint32_t barrier) {
  NVFP4_SM90_ASM(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(to),
      "f"(v.x), "f"(v.y), "r"(barrier) : "memory");
}

__device__ __forceinline__ void store_async(uint32_t to, float4 v, uint32_t barrier) {
  NVFP4_SM90_ASM(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
      "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(barrier) : "memory");
}

}  // namespace nvfp4
