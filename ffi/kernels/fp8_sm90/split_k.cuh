// Adds up the sums of the blocks that split a tile's K, through distributed shared memory.
#pragma once

#include "kernels/fp8_sm90/schedule.cuh"
#include "kernels/ptx/cluster_sm90.cuh"

namespace nvfp4::fp8 {

// A reduce-scatter. A fragment is a lane's four sums for eight m, and the block of rank r gets the r-th run
// of `fragments_each`. It adds them in the order of the ranks, into the first of its `sums`, and returns
// their m. They arrive in the pipeline's buffers, so all of the block's warps must be done with those.
template <class Traits>
__device__ __forceinline__ RowRange reduce_cluster(const Parameters& p, uint32_t shared, int rows,
                                                   float (&sums)[Traits::kAccumulators]) {
  constexpr int kFragments = Traits::kTileM / 8, kFragmentBytes = 32 * Traits::kConsumerWarps * 16;
  const uint32_t thread = fresh_thread_index(), first = shared + kStages + thread * 16,
                 barrier = shared + kReductionBarrier;
  const int each = p.fragments_each, begin = cluster_rank() * each * 8, size = min(rows - begin, each * 8);
  if (thread == 0 && size > 0) barrier_expect(barrier, (p.split_k - 1) * ceil_div(size, 8) * kFragmentBytes);
  cluster_arrive();
  cluster_wait();
#pragma unroll
  for (int i = 0, rank = 0, place = 0; i < kFragments; ++i) {
    if (8 * i >= rows) break;
    const uint32_t to = first + (cluster_rank() * each + place) * kFragmentBytes;
    const float4 fragment = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
    if (rank == cluster_rank()) {  // `store_async` would take the slow way between SMs even then.
      shared_at<float4>(to) = fragment;
    } else {
      store_async(map_to_rank(to, rank), fragment, map_to_rank(barrier, rank));
    }
    if (++place == each) place = 0, ++rank;
  }
  if (size <= 0) return {};

  barrier_wait<Scope::kCluster>(barrier, 0);
#pragma unroll
  for (float& sum : sums) sum = 0;
#pragma unroll 1
  for (uint32_t rank = 0; rank < p.split_k; ++rank) {
#pragma unroll
    for (int i = 0; i < kFragments / 2; ++i) {
      const float4 v =
          8 * i < size ? shared_at<float4>(first + (rank * each + i) * kFragmentBytes) : float4{};
      sums[4 * i] += v.x, sums[4 * i + 1] += v.y, sums[4 * i + 2] += v.z, sums[4 * i + 3] += v.w;
    }
  }
  return {begin, size};
}

}  // namespace nvfp4::fp8
