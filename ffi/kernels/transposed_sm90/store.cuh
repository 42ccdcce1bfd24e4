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

// Reduce-scatters a tile across the cluster: the block of rank i % split_n sums fragment i, in the order of
// the ranks, and calls put(i, sum). It receives them in its stages, as [i / split_n][rank][MMA][thread].
template <class Traits, class Get, class Put>
__device__ __forceinline__ void reduce_cluster(const Parameters& p, Shared shared, int rows, Get get,
                                               Put put) {
  constexpr uint32_t kMmaBytes = 32 * kConsumers * sizeof(float4), kSlotBytes = Traits::kMmas * kMmaBytes;
  const uint32_t rank = blockIdx.x, count = ceil_div(rows, 8),
                 first_slot = shared.stages() + threadIdx.x * 16;
  const uint32_t own = (count + p.split_n - 1 - rank) / p.split_n;
  if (threadIdx.x == 0) barrier_expect(shared.reduced(), own * (p.split_n - 1) * kSlotBytes);
  cluster_arrive();  // Past this barrier, no block reads its stages.
  cluster_wait();

  uint32_t owner = 0, slot = first_slot + rank * kSlotBytes;
#pragma unroll
  for (int i = 0; i < Traits::kTileM / 8; ++i) {
    if (i >= count) break;
    float4 v[Traits::kMmas];
    get(i, v);
#pragma unroll
    for (int j = 0; j < Traits::kMmas; ++j) {
      if (owner == rank) {
        shared_at<float4>(slot + j * kMmaBytes) = v[j];
      } else {
        store_async(map_to_rank(slot, owner) + j * kMmaBytes, v[j], map_to_rank(shared.reduced(), owner));
      }
    }
    if (++owner == p.split_n) owner = 0, slot += p.split_n * kSlotBytes;
  }
  barrier_wait<Scope::kCluster>(shared.reduced(), 0);

#pragma unroll 1
  for (uint32_t i = 0; i < own; ++i) {
    float4 sum[Traits::kMmas] = {};
#pragma unroll 2
    for (uint32_t from = i * p.split_n; from < (i + 1) * p.split_n; ++from) {
#pragma unroll
      for (int j = 0; j < Traits::kMmas; ++j)
        sum[j] = sum[j] + shared_at<float4>(first_slot + from * kSlotBytes + j * kMmaBytes);
    }
    put(i * p.split_n + rank, sum);
  }
}

}  // namespace nvfp4::transposed
