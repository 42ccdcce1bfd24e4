// Sums the transposed kernel's accumulators over a cluster, and stores dx.
//
// A fragment is a lane's four accumulators of one MMA for eight m: two adjacent k, at m = 2t and 2t + 1.
#pragma once

#include "kernels/ptx/cluster_sm90.cuh"
#include "kernels/ptx/tma_sm90.cuh"
#include "kernels/ptx/wgmma_sm90.cuh"
#include "kernels/transposed_sm90/schedule.cuh"

namespace nvfp4::transposed {

// float32 results go straight to memory. bfloat16 ones go through shared memory, from where TMA stores them
// while the next tile is multiplied. There each fragment is a box of eight swizzled rows for each 64 k.
template <class Traits>
class TileStore {
  static constexpr int kBoxBytes = 8 * Traits::kTileK * 2;

 public:
  using Fragments = float4[Traits::kMmas];

  // `k` is the lane's first in the tile. All consumers construct one together.
  __device__ TileStore(const Parameters& p, Shared shared, Tile tile, uint32_t k)
      : p_(p), problem_(p.problem), results_(shared.base + p.results), tile_(tile), k_(k) {
    wait_tma_stores();
    named_barrier_wait(kConsumersMeet, 32 * kConsumers);
  }

  __device__ __forceinline__ void put_bfloat16(uint32_t index, const Fragments& v) const {
    uint32_t even[Traits::kMmas], odd[Traits::kMmas];
#pragma unroll
    for (int j = 0; j < Traits::kMmas; ++j) {
      even[j] = round_pair(DType::kBF16, v[j].x, v[j].z), odd[j] = round_pair(DType::kBF16, v[j].y, v[j].w);
    }
    using Words = std::conditional_t<Traits::kMmas == 2, uint2, uint32_t>;
    shared_at<Words>(results_ + in_box(row_of(0), k_) + index * kBoxBytes) = reinterpret_cast<Words&>(even);
    shared_at<Words>(results_ + in_box(row_of(0) + 1, k_) + index * kBoxBytes) =
        reinterpret_cast<Words&>(odd);
  }

  __device__ __forceinline__ void put_float32(uint32_t index, const Fragments& v) const {
    const int m = row_of(index), rows = tile_.k_begin + k_ < problem_.k ? tile_.m.size : 0;
    float2* const to = reinterpret_cast<float2*>(address_of<float>(m) + k_);
#pragma unroll
    for (int j = 0; j < Traits::kMmas; ++j) {
      if (m < rows) to[j] = {v[j].x, v[j].z};
      if (m + 1 < rows) to[problem_.k / 2 + j] = {v[j].y, v[j].w};
    }
  }

  // Stores the bfloat16 fragments that this block has put.
  __device__ __forceinline__ void flush(uint32_t warp) const {
    fence_async_proxy();
    named_barrier_wait(kConsumersMeet, 32 * kConsumers);
    const uint32_t whole = tile_.m.size / 8;
#pragma unroll 1
    for (uint32_t i = warp * p_.split_n + blockIdx.x; i < whole; i += kConsumers * p_.split_n) {
      if (threadIdx.x % 32 == 0)
        tma_store(p_.dx, 0, tile_.m.begin + 8 * i, tile_.k_begin / 64, results_ + i * kBoxBytes);
    }
    // The rest of the last box may be another group's rows.
    const uint32_t m = threadIdx.x / (Traits::kTileK / 8), k = threadIdx.x % (Traits::kTileK / 8) * 8;
    if (m < tile_.m.size % 8 && tile_.k_begin + k < problem_.k && whole % p_.split_n == blockIdx.x) {
      *reinterpret_cast<uint4*>(address_of<uint16_t>(8 * whole + m) + k) =
          shared_at<uint4>(results_ + whole * kBoxBytes + in_box(m, k));
    }
  }

 private:
  static __device__ uint32_t row_of(uint32_t index) { return 8 * index + threadIdx.x % 4 * 2; }
  static __device__ uint32_t in_box(uint32_t m, uint32_t k) {
    return k / 64 * 1024 + m * 128 + (k % 64 * 2 ^ m * 16);
  }

  template <class T>
  __device__ T* address_of(int m) const {
    return static_cast<T*>(problem_.dx) + ((tile_.m.begin + m) * problem_.k + tile_.k_begin);
  }

  const Parameters& p_;
  const TransposedProblem& problem_;
  const uint32_t results_;
  const Tile tile_;
  const uint32_t k_;
};

// Reduce-scatters a tile across the cluster: the block of rank i % split_n sums fragment i, and calls
// put(i, sum). It keeps its own in its stages, and receives the others as [i / split_n][sender][MMA][thread].
// They have a buffer to themselves, so a block sends without waiting for the others to finish.
template <class Traits, class Get, class Put>
__device__ __forceinline__ void reduce_cluster(const Parameters& p, Shared shared, int rows, Get get,
                                               Put put) {
  constexpr uint32_t kMmaBytes = 32 * kConsumers * sizeof(float4), kSlotBytes = Traits::kMmas * kMmaBytes;
  const uint32_t rank = blockIdx.x, count = ceil_div(rows, 8), senders = p.split_n - 1;
  const uint32_t kept = shared.stages() + threadIdx.x * 16,
                 received = shared.base + p.partial_sums + threadIdx.x * 16;
  cluster_wait();  // Every block has set up its barrier.

  uint32_t owner = 0, round = 0, own = 0;
#pragma unroll
  for (int i = 0; i < Traits::kTileM / 8; ++i) {
    if (i >= count) break;
    float4 v[Traits::kMmas];
    get(i, v);
    const uint32_t slot = received + (round * senders + rank - (rank > owner)) * kSlotBytes;
#pragma unroll
    for (int j = 0; j < Traits::kMmas; ++j) {
      if (owner == rank) {
        shared_at<float4>(kept + round * kSlotBytes + j * kMmaBytes) = v[j];
      } else {
        store_async(map_to_rank(slot, owner) + j * kMmaBytes, v[j], map_to_rank(shared.reduced(), owner));
      }
    }
    own += owner == rank;
    if (++owner == p.split_n) owner = 0, ++round;
  }
  if (threadIdx.x == 0) barrier_expect(shared.reduced(), own * senders * kSlotBytes);
  barrier_wait<Scope::kCluster>(shared.reduced(), 0);

  // Several at a time, to overlap their loads. Past the last, it is summed again.
  constexpr int kAtOnce = Traits::kTileM <= 32 ? 1 : 4 / Traits::kMmas;
#pragma unroll 1
  for (uint32_t first = 0; first < own; first += kAtOnce) {
    float4 sums[kAtOnce][Traits::kMmas] = {};
    auto add = [&](uint32_t base, uint32_t pitch) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
#pragma unroll
        for (int j = 0; j < Traits::kMmas; ++j)
          sums[i][j] = sums[i][j] + shared_at<float4>(base + min(first + i, own - 1) * pitch + j * kMmaBytes);
      }
    };
    add(kept, kSlotBytes);
    add(received, senders * kSlotBytes);
#pragma unroll 1
    for (uint32_t from = 1; from < senders; ++from) add(received + from * kSlotBytes, senders * kSlotBytes);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) put(min(first + i, own - 1) * p.split_n + rank, sums[i]);
  }
}

}  // namespace nvfp4::transposed
