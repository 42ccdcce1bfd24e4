// The wgmma kernel, and how it tiles a problem. The planner reads this file too, so the two cannot disagree.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>

#include "kernels/common/problem.h"
#include "kernels/common/tensor_core.h"

namespace nvfp4 {

struct WgmmaTiling {
  int tile_m;    // Rows of x in a tile. A float32 row counts twice.
  int tile_n;    // 64 for each warpgroup along N.
  int split_k;   // Blocks in a cluster that split one tile's K: 1 to 8.
  int clusters;  // In the grid. With split-K there is one for each tile.

  // Whole tiles leave SMs idle in the last wave. A tail replaces that wave with narrower tiles, at most one
  // for each block. It counts in strips, which are the 64 weight rows of one warpgroup.
  int tail_own = 0;     // Strips that a block multiplies over all of K.
  int tail_shared = 0;  // Further strips, whose K it splits with its neighbours through scratch memory.
  int tail_split = 1;   // The blocks that share them: 2 to 8, and 1 if there are none.

  template <class Visit>
  void for_each_field(Visit visit) {
    visit("tile_m", tile_m), visit("tile_n", tile_n), visit("split_k", split_k), visit("clusters", clusters);
    visit("tail_own", tail_own), visit("tail_shared", tail_shared), visit("tail_split", tail_split);
  }

  static constexpr int kStepK = 64;       // K is a multiple of this: one swizzled line of x.
  static constexpr int kLineBytes = 128;  // A row of a swizzled TMA box: 64 values of x, or a chunk of codes.
  static constexpr int kSharedLimit = 232448;
  static constexpr int kAlignment = 1024;  // Of a tile under TMA's 128-byte swizzle.
  static constexpr int kMaxStages = 9;
  static constexpr int kMaxSplitK = 8;
  static constexpr int kStageBarrierBytes = 24;
  static constexpr int kBarrierBytes = kMaxStages * kStageBarrierBytes + 8;  // The last is split-K's.
  static constexpr int kStripRows = 64;
  static constexpr int kFragmentBytes = 512;  // A warp's accumulators for eight m.
  static constexpr int kFlagBytes = 1024;     // Of a block: 64 bits for each warp and each sender.

  constexpr int n_warpgroups() const { return tile_n / kStripRows; }

  // One warpgroup would leave the SM half idle, so several interleave along K. This needs split-K.
  constexpr int k_warpgroups() const { return tile_n > 64 ? 1 : tile_m <= 48 ? 3 : 2; }
  constexpr int consumers() const { return n_warpgroups() * k_warpgroups(); }

  // Tiles with a small M are bound by unpacking, which is cheaper once x is reordered. That pays only where
  // a small M meets a large N.
  constexpr bool reorders_x() const { return tile_m <= (tile_n > 64 ? 80 : 16); }

  // A gathered x comes by cp.async, and needs those warps to make it visible to the MMA.
  constexpr bool can_gather() const { return reorders_x() && tile_n > 64; }

  // A grouped kernel's producer needs more registers, which the largest tiles cannot spare.
  constexpr bool can_group() const {
    return tile_n > 64 && tile_m <= (tile_n == 256 ? 96 : tile_n == 192 ? 144 : 256);
  }

  // The K of x in a pipeline stage. Large tiles take a chunk in several stages, so that the pipeline stays
  // deep.
  constexpr int stage_k() const {
    if (tile_n == 64 || tile_m <= (tile_n == 128 ? 64 : 48)) return kChunkK;
    return tile_m <= 128 ? 128 : 64;
  }
  constexpr int stages_per_chunk() const { return kChunkK / stage_k(); }
  constexpr int stage_lines() const { return stage_k() * 2 / kLineBytes; }  // For each row of x.
  constexpr int x_stage_bytes() const { return tile_m * stage_k() * 2; }
  constexpr int chunk_bytes() const { return tile_n * kChunkRowBytes; }

  // A chunk of weights arrives with its first stage of x and is free after its last.
  constexpr int chunk_slots(int stages) const { return ceil_div(stages - 1, stages_per_chunk()) + 1; }
  constexpr int pipeline_bytes(int stages) const {
    return stages * x_stage_bytes() + chunk_slots(stages) * chunk_bytes();
  }
  constexpr int shared_bytes(int stages, int groups) const {  // The barriers come first.
    return kAlignment + pipeline_bytes(stages) + (has_receive_buffer() ? partial_bytes() : 0) +
           group_table_bytes(groups);
  }
  constexpr int stages(int groups) const {
    int count = kMaxStages;
    while (shared_bytes(count, groups) > kSharedLimit) --count;
    return count - count % k_warpgroups();  // A warpgroup must see every phase of its barriers.
  }

  constexpr bool has_tail() const { return tail_own + tail_shared > 0; }

  // The blocks that split K, in either way.
  constexpr int ranks() const { return split_k * tail_split; }

  // The epilogue takes this many fragments at a time.
  constexpr int fragment_batch() const {
    return tile_n == 64 || tile_m <= 32 ? 1 : tile_m >= 192 && tile_n == 128 ? 4 : 2;
  }

  // The warps that split K for the same n are peers. Each finishes this many batches.
  constexpr int peers() const { return ranks() * k_warpgroups(); }
  constexpr int peer_batches() const { return ceil_div(tile_m / 8 / fragment_batch(), peers()); }

  // The partial sums that a block receives.
  constexpr int partial_bytes() const {
    const int warps = 4 * (split_k > 1 ? consumers() : tail_shared);
    return warps * peers() * peer_batches() * fragment_batch() * kFragmentBytes;
  }

  // In a cluster they get shared memory of their own, if that leaves the pipeline enough. Otherwise they
  // reuse its buffers, and must wait until no block reads those any more.
  constexpr bool has_receive_buffer() const {
    const int enough = std::max(4, 2 * k_warpgroups());
    return split_k > 1 && stages_per_chunk() == 1 &&
           kAlignment + pipeline_bytes(enough) + partial_bytes() <= kSharedLimit;
  }
  constexpr int64_t scratch_bytes() const {
    return tail_shared ? int64_t{clusters} * (kFlagBytes + partial_bytes()) : 0;
  }

  // How each of `m_tiles` rows of tiles cuts `rows` weight rows: into whole tiles, then the tail's.
  struct Cut {
    int64_t whole_tiles, tail_tiles;
  };
  constexpr Cut cut(int64_t m_tiles, int64_t rows) const {
    if (!has_tail()) return {ceil_div(rows, tile_n), 0};
    const int64_t split_rows = (tail_split * tail_own + tail_shared) * kStripRows;
    const int64_t most_rows = clusters / m_tiles / tail_split * split_rows;
    const int64_t whole_tiles = ceil_div(std::max<int64_t>(rows - most_rows, 0), tile_n);
    return {whole_tiles,
            ceil_div(std::max<int64_t>(rows - whole_tiles * tile_n, 0), split_rows) * tail_split};
  }
};

// The (tile_m, tile_n) that are compiled. Registers bound their product.
// clang-format off
#define NVFP4_WGMMA_TILES(TILE)                               \
  TILE(16, 64) TILE(16, 128)  TILE(16, 192)  TILE(16, 256)    \
  TILE(32, 64) TILE(32, 128)  TILE(32, 192)  TILE(32, 256)    \
  TILE(48, 64) TILE(48, 128)  TILE(48, 192)  TILE(48, 256)    \
  TILE(64, 64) TILE(64, 128)  TILE(64, 192)  TILE(64, 256)    \
  TILE(80, 64) TILE(80, 128)  TILE(80, 192)  TILE(80, 256)    \
               TILE(96, 128)  TILE(96, 192)  TILE(96, 256)    \
               TILE(112, 128) TILE(112, 192) TILE(112, 256)   \
               TILE(128, 128) TILE(128, 192) TILE(128, 256)   \
               TILE(144, 128) TILE(144, 192)                  \
               TILE(160, 128)                                 \
               TILE(192, 128) TILE(192, 192)                  \
               TILE(224, 128)                                 \
               TILE(256, 128)
// clang-format on

// Whether the kernel can address these operands. TMA takes only 16-byte aligned arrays.
inline bool wgmma_can_address(const MatmulProblem& p, const void* scratch) {
  const Fusion& f = p.fusion;
  return is_aligned(p.x, 16) && is_aligned(scratch, 16) && is_aligned(p.group_sizes, 4) &&
         is_aligned(f.gather, 4) && f.residual.has_aligned_elements() &&
         std::all_of(f.weights, f.weights + f.weight_count, [](const Weight& w) {
           return is_aligned(w.codes, 16) && is_aligned(w.block_scales, 4) &&
                  w.epilogue.has_aligned_elements();
         });
}

cudaError_t load_wgmma();

// The tiling must be one that the planner accepts for the problem, and a float32 x must be split.
// `scratch` has the tiling's scratch_bytes, with any contents.
cudaError_t launch_wgmma(const MatmulProblem& problem, const WgmmaTiling& tiling, void* scratch,
                         cudaStream_t stream);

}  // namespace nvfp4
