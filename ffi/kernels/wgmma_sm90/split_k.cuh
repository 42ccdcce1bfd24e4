// The wgmma kernel's split-K reductions: over a block's warpgroups, then over the cluster's blocks.
//
// Both reuse the pipeline's buffers, so they start after the kMainloopDone barrier.
#pragma once

#include "kernels/ptx/cluster_sm90.cuh"
#include "kernels/ptx/sm80.cuh"
#include "kernels/ptx/wgmma_sm90.cuh"
#include "kernels/wgmma_sm90/store.cuh"

namespace nvfp4::wgmma {

constexpr int kFragmentBytes = 32 * sizeof(float4);

// Adds the other warpgroups' accumulators to those of the first. Returns whether this warp is in the first.
template <class Traits>
__device__ __forceinline__ bool reduce_warpgroups(uint32_t buffers, int warp,
                                                  float (&accumulators)[Traits::kAccumulators]) {
  constexpr int kFragments = Traits::kAccumulators / 4;
  auto partial = [&](int warp, int i) -> float4& {
    return shared_at<float4>(buffers + (warp * kFragments + i) * kFragmentBytes + threadIdx.x % 32 * 16);
  };
  if (warp >= Traits::kNWarps) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) partial(warp, i) = fragment(accumulators, i);
    named_barrier_arrive(kWarpgroupPartialsStored, 32 * Traits::kConsumerWarps);
    return false;
  }
  named_barrier_wait(kWarpgroupPartialsStored, 32 * Traits::kConsumerWarps);
#pragma unroll
  for (int warpgroup = 1; warpgroup < Traits::kKWarpgroups; ++warpgroup) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const float4 v = partial(warp + warpgroup * Traits::kNWarps, i);
      accumulators[4 * i] += v.x, accumulators[4 * i + 1] += v.y;
      accumulators[4 * i + 2] += v.z, accumulators[4 * i + 3] += v.w;
    }
  }
  fence_accumulators(accumulators);
  return true;
}

// A warp's part in the reduce-scatter across the cluster. Warp w's accumulators go to the block of rank
// w % split_k. There, the split_k warps from `first_warp` on divide those fragments among them.
struct ScatterRole {
  int first_warp, destination;

  __device__ ScatterRole(const Parameters& p, int warp)
      : destination(p.split_k > 1 ? uint32_t(warp) % p.split_k : 0) {
    first_warp = warp - destination;
  }

  // The warp whose n this one stores. It may lie past the tile's last.
  __device__ int stored_warp(const Parameters& p) const {
    return p.split_k > 1 ? first_warp + cluster_rank() : first_warp;
  }
};

// Reduce-scatters the accumulators across the cluster, adding them in the order of the ranks, and stores y.
// A block receives them as [first_warp / split_k][sender's rank][fragment].
template <class T, class Traits>
__device__ __forceinline__ void reduce_cluster_and_store(const Parameters& p, Tile tile, ScatterRole role,
                                                         const TileStore<T>& tile_store, uint32_t buffers,
                                                         const float (&accumulators)[Traits::kAccumulators]) {
  constexpr int kFragments = Traits::kAccumulators / 4;
  const int split_k = p.split_k, fragments = ceil_div<uint32_t>(tile.m.size * p.terms, 8);
  const uint32_t received = buffers + role.first_warp * kFragments * kFragmentBytes + threadIdx.x % 32 * 16;
  const uint32_t barrier = reduction_barrier(buffers);
  const uint32_t slot = received + cluster_rank() * kFragments * kFragmentBytes;
  const bool stays = role.destination == cluster_rank();
  cluster_arrive();
  cluster_wait();
  if (stays) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i)
      shared_at<float4>(slot + i * kFragmentBytes) = fragment(accumulators, i);
  } else {
    const uint32_t to = map_to_rank(slot, role.destination), arrival = map_to_rank(barrier, role.destination);
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      if (i < fragments) store_async(to + i * kFragmentBytes, fragment(accumulators, i), arrival);
    }
  }
  if (elect_one()) barrier_expect(barrier, stays ? (split_k - 1) * fragments * kFragmentBytes : 0);
  named_barrier_wait(kBlockPartialsStored, 32 * Traits::kNWarps);  // Overlaps the other blocks' stores.
  barrier_wait<Scope::kCluster>(barrier, 0);
  if (role.stored_warp(p) >= Traits::kNWarps) return;

  auto partial = [&](int rank, int i) {
    return shared_at<float4>(received + (rank * kFragments + i) * kFragmentBytes);
  };
  const int sharing_warps = min(split_k, Traits::kNWarps - role.first_warp);
  tile_store.template store<1>(role.destination, sharing_warps, fragments, [&](int i) {
    float4 sum = partial(0, i) + partial(1, i);
#pragma unroll 1
    for (int rank = 2; rank < split_k; ++rank) sum = sum + partial(rank, i);
    return sum;
  });
}

}  // namespace nvfp4::wgmma
