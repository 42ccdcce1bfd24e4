// The mma kernel's parameters, and which tiles each cluster takes.
#pragma once

#include "kernels/common/m_tiles.cuh"
#include "kernels/mma_sm80/mma.h"

namespace nvfp4::mma {

constexpr int kTileN = MmaTiling::kTileN, kPartialBytes = MmaTiling::kPartialBytes;

// Splits tiles evenly over the clusters. The first `extra` get one more.
struct Partition {
  uint32_t each, extra;
  constexpr Partition(uint32_t tiles, uint32_t clusters) : each(tiles / clusters), extra(tiles % clusters) {}
  constexpr uint32_t begin(uint32_t cluster) const {
    return cluster * each + (cluster < extra ? cluster : extra);
  }
};

// Each 64 bytes of these cost the first warp that reads them a cache miss, so they are in the order of use.
struct Parameters {
  Partition dense_partition;
  uint32_t splits_k, block_k;  // 1 if two blocks split K, and how much of it a block's warps take at once.
  uint32_t last_n, code_pitch, scale_pitch, tile_m, pass_tiles;
  MatmulProblem problem;
  uint32_t warps, k_warps;
  uint32_t n_tiles, n_stride, k_stride;  // Strides are from one of a warp's own chunks to the next.
  uint32_t m_pairs_log2, m_pair_bytes, tile_bytes;                        // Of the warps' partials.
  uint32_t warp_partials, block_partials, columns, barrier, group_table;  // Offsets in shared memory.

  Parameters(const MatmulProblem& p, const MmaTiling& t)
      : dense_partition(ceil_div(p.n, kTileN), t.clusters),
        splits_k(t.split_k > 1),
        block_k(t.k_warps * kChunkK),
        last_n(p.n - 1),
        code_pitch(p.k / 2),
        scale_pitch(p.k / 16),
        tile_m(t.tile_m),
        pass_tiles(t.pass_tiles),
        problem(p),
        warps(t.warps),
        k_warps(t.k_warps),
        n_tiles(ceil_div(p.n, kTileN)),
        n_stride(t.warps / t.k_warps * kTileN),
        k_stride(t.split_k * block_k),
        m_pairs_log2(__builtin_ctz(t.tile_m / 2)),
        m_pair_bytes(t.k_warps * kPartialBytes),
        tile_bytes(m_pair_bytes << m_pairs_log2),
        warp_partials(t.x_bytes(p.x_type)),
        block_partials(warp_partials + t.warp_partial_bytes()),
        columns(block_partials + t.block_partial_bytes()),
        barrier(columns + t.column_bytes()),
        group_table(barrier + t.kBarrierBytes) {}
};

// Consecutive tiles along N, for one tile of M, whose partials are reduced together.
struct Pass {
  MTile m;
  uint32_t n_begin, n_size;
};

// Cuts a cluster's tiles into passes.
template <bool kGrouped, bool kAligned>
class Scheduler {
 public:
  __device__ Scheduler(const Parameters& p, uint2* group_table)
      : p_(p), m_tiles_(p.problem, kGrouped, p.tile_m, group_table) {
    const Partition partition =
        kGrouped ? Partition(m_tiles_.size() * p.n_tiles, gridDim.y) : p.dense_partition;
    const uint32_t begin = partition.begin(blockIdx.y);
    left_ = partition.each + (blockIdx.y < partition.extra);
    m_tile_ = kGrouped ? begin / p.n_tiles : blockIdx.x >> p.splits_k;
    n_tile_ = kGrouped ? begin % p.n_tiles : begin;
  }

  __device__ bool done() const { return !left_; }

  __device__ Pass next() {
    const uint32_t tiles = min(kGrouped ? min(left_, p_.n_tiles - n_tile_) : left_, p_.pass_tiles);
    const Pass pass = {m_tiles_[m_tile_], n_tile_ * kTileN, tiles * kTileN};
    left_ -= tiles, n_tile_ += tiles;
    if (kGrouped && n_tile_ == p_.n_tiles) n_tile_ = 0, ++m_tile_;
    return pass;
  }

 private:
  const Parameters& p_;
  const MTiles<kAligned> m_tiles_;
  uint32_t left_, m_tile_, n_tile_;
};

}  // namespace nvfp4::mma
