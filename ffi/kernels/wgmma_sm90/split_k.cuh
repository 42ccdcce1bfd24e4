// The wgmma kernel's split-K reduction: a reduce-scatter among peers, the warps that have the same n.
//
// Peers lie in different blocks and, where tile_n is 64, in different warpgroups. Each finishes a run of the
// fragments, for which all of them send it their partial sums. Sums go in the order of the peers, so every
// run gives the same bits.
//
// A cluster exchanges through shared memory, which is quicker. But clusters of more than two reach only some
// of the SMs, so the tail exchanges through scratch memory, in L2.
#pragma once

#include "kernels/common/unpack.cuh"
#include "kernels/ptx/cluster_sm90.cuh"
#include "kernels/ptx/global_sm80.cuh"
#include "kernels/ptx/sm80.cuh"
#include "kernels/wgmma_sm90/store.cuh"

namespace nvfp4::wgmma {

constexpr int kFragmentBytes = WgmmaTiling::kFragmentBytes;

// One warp's part. A block receives [warp][sender][fragment], where warps count from the first whose K is
// split.
template <class Traits>
class ReduceScatter {
  static constexpr int kKWarpgroups = Traits::kKWarpgroups, kBatch = Traits::kFragmentBatch;
  static constexpr int kBatchBytes = kBatch * kFragmentBytes;

 public:
  static constexpr int kPairBatches = ceil_div(Traits::kFragments / kBatch, 2 * kKWarpgroups);

  __device__ ReduceScatter(const Parameters& p, const Tile& tile, uint32_t warp)
      : p_(p),
        rank_(tile.rank),
        first_block_(tile.tail_index - tile.rank),
        warp_(kKWarpgroups > 1 ? warp : warp - 4 * tile.own),
        peer_(kKWarpgroups > 1 ? warp / 4 * p.ranks + tile.rank : tile.rank),
        batches_(ceil_div<uint32_t>(tile.m.size * p.terms, 8 * kBatch)) {}

  // The batches of fragments that it finishes.
  __device__ uint32_t first_batch() const { return min(peer_ * p_.peer_batches, batches_); }
  __device__ uint32_t end_batch() const { return min((peer_ + 1) * p_.peer_batches, batches_); }

  // Announces the bytes that it will receive, and waits until every block of the cluster can take them.
  __device__ __forceinline__ void meet_cluster(uint32_t buffers) const {
    const uint32_t bytes = (p_.ranks - 1) * kKWarpgroups * (end_batch() - first_batch()) * kBatchBytes;
    if (elect_one()) barrier_expect(reduction_barrier(buffers), bytes);
    cluster_wait();
  }

  // Blocks that have a receive buffer have met before their main loop.
  __device__ __forceinline__ void send_in_cluster(uint32_t buffers,
                                                  const float (&accumulators)[Traits::kAccumulators]) const {
    const uint32_t barrier = reduction_barrier(buffers);
    if (!has_receive_buffer<Traits>(p_)) {
      named_barrier_wait(kMainloopDone, Traits::kPipelineReaders);
      cluster_arrive();
      meet_cluster(buffers);
    }
    send(accumulators, [&](uint32_t rank, uint32_t offset, int i, float4 v) {
      if (rank == rank_) {
        shared_at<float4>(received(buffers) + offset + i * kFragmentBytes) = v;
      } else {
        store_async(map_to_rank(received(buffers) + offset, rank) + i * kFragmentBytes, v,
                    map_to_rank(barrier, rank));
      }
    });
  }

  __device__ __forceinline__ void wait_in_cluster(uint32_t buffers) const {
    if (kKWarpgroups > 1) named_barrier_wait(kPartialsStored, 32 * Traits::kConsumerWarps);
    barrier_wait<Scope::kCluster>(reduction_barrier(buffers), 0);
  }

  __device__ void prefetch_flags() const { prefetch_to_l2(flag(rank_, 0)); }

  // Nothing clears scratch memory before a launch. So a raised flag is a random 64-bit number, which no data
  // holds, and its reader lowers it again. Blocks wait only for their neighbours in the grid, and that has no
  // more blocks than the GPU has SMs.
  __device__ __forceinline__ void send_in_scratch(const float (&accumulators)[Traits::kAccumulators]) const {
    send(accumulators, [&](uint32_t rank, uint32_t offset, int i, float4 v) {
      __stcg(reinterpret_cast<float4*>(partials(rank) + offset + i * kFragmentBytes), v);
    });
  }

  __device__ __forceinline__ void wait_in_scratch() const {
    __syncwarp();
    const uint32_t other = threadIdx.x % 32;
    if (other < p_.ranks) store_release(flag(other, rank_), p_.raised);
    uint64_t* const incoming = flag(rank_, min(other, p_.ranks - 1u));
    while (!__all_sync(~0u, load_acquire(incoming) == p_.raised)) continue;
    __syncwarp();
    if (other < p_.ranks) *incoming = 0;
    __syncwarp();
  }

  template <bool kInCluster>
  __device__ __forceinline__ void sum(uint32_t buffers, uint32_t batch, float4 (&sums)[kBatch]) const {
    constexpr int kAtOnce = kKWarpgroups > 1 ? 2 * kKWarpgroups : kInCluster ? 2 : 4;
#pragma unroll
    for (float4& sum : sums) sum = {};
#pragma unroll 1
    for (uint32_t first = 0; first < peers(); first += kAtOnce) {
      float4 parts[kAtOnce][kBatch] = {};
#pragma unroll
      for (int s = 0; s < kAtOnce; ++s) {
        if (s && first + s >= peers()) continue;
        const uint32_t offset = offset_of(warp_, first + s) + (batch - first_batch()) * kBatchBytes;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          parts[s][i] =
              kInCluster
                  ? shared_at<float4>(received(buffers) + offset + i * kFragmentBytes)
                  : __ldcg(reinterpret_cast<const float4*>(partials(rank_) + offset + i * kFragmentBytes));
        }
      }
#pragma unroll
      for (int s = 0; s < kAtOnce; ++s) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) sums[i] = sums[i] + parts[s][i];
      }
    }
    constexpr float kUnit = Unpack<typename Traits::T>::kUnit;
#pragma unroll
    for (float4& v : sums) v = {v.x * kUnit, v.y * kUnit, v.z * kUnit, v.w * kUnit};
  }

  // The same for its fragment number i, in a cluster of two, and still in the operands' unit.
  __device__ __forceinline__ float4 sum_in_pair(uint32_t buffers, int i) const {
    constexpr int kSenderBytes = kPairBatches * kBatchBytes;
    const uint32_t first = received(buffers) + warp_ * 2 * kKWarpgroups * kSenderBytes +
                           threadIdx.x % 32 * sizeof(float4) + i * kFragmentBytes;
    float4 sum = shared_at<float4>(first);
#pragma unroll
    for (int sender = 1; sender < 2 * kKWarpgroups; ++sender)
      sum = sum + shared_at<float4>(first + sender * kSenderBytes);
    return sum;
  }

 private:
  __device__ uint32_t received(uint32_t buffers) const {
    return buffers + (has_receive_buffer<Traits>(p_) ? p_.received : 0);
  }
  __device__ uint32_t peers() const { return p_.ranks * kKWarpgroups; }

  __device__ uint32_t offset_of(uint32_t warp, uint32_t sender) const {
    return (warp * peers() + sender) * p_.peer_batches * kBatchBytes + threadIdx.x % 32 * sizeof(float4);
  }

  // Calls store(rank, offset, i, fragment) for fragment i of each batch.
  template <class Store>
  __device__ __forceinline__ void send(const float (&accumulators)[Traits::kAccumulators],
                                       Store store) const {
    uint32_t rank = 0, warp = kKWarpgroups > 1 ? warp_ % 4 : warp_, place = 0;
#pragma unroll
    for (int batch = 0; batch < Traits::kFragments / kBatch; ++batch) {
      if (batch < batches_) {
        const uint32_t offset = offset_of(warp, peer_) + place * kBatchBytes;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) store(rank, offset, i, fragment(accumulators, batch * kBatch + i));
      }
      if (++place == p_.peer_batches) place = 0, ++rank;
      if (kKWarpgroups > 1 && rank == p_.ranks) rank = 0, warp += 4;
    }
  }

  // A block's scratch memory has a flag for each of its warps and each sender, and then the partial sums.
  __device__ uint8_t* scratch(uint32_t rank) const {
    return p_.scratch + (first_block_ + rank) * p_.block_scratch_bytes;
  }
  __device__ uint8_t* partials(uint32_t rank) const { return scratch(rank) + WgmmaTiling::kFlagBytes; }
  __device__ uint64_t* flag(uint32_t rank, uint32_t sender) const {
    return reinterpret_cast<uint64_t*>(scratch(rank)) + (warp_ * WgmmaTiling::kMaxSplitK + sender);
  }

  const Parameters& p_;
  const uint32_t rank_, first_block_, warp_, peer_, batches_;
};

}  // namespace nvfp4::wgmma
