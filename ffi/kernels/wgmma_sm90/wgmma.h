// The wgmma kernel, and how it tiles a problem. The planner reads this file too, so the two cannot disagree.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/problem.h"
#include "kernels/common/tensor_core.h"

namespace nvfp4 {

struct WgmmaTiling {
  int tile_m;    // Rows of x in a tile. A float32 row counts twice.
  int tile_n;    // 64 for each warpgroup along N.
  int split_k;   // Blocks in a cluster that split one tile's K: 1 to 8.
  int clusters;  // In the grid. With split-K there is one for each tile.

  template <class Visit>
  void for_each_field(Visit visit) {
    visit("tile_m", tile_m), visit("tile_n", tile_n), visit("split_k", split_k), visit("clusters", clusters);
  }

  static constexpr int kStepK = 64;       // K is a multiple of this: one swizzled line of x.
  static constexpr int kLineBytes = 128;  // A row of a swizzled TMA box: 64 values of x, or a chunk of codes.
  static constexpr int kSharedLimit = 232448;
  static constexpr int kAlignment = 1024;  // Of a tile under TMA's 128-byte swizzle.
  static constexpr int kMaxStages = 8;
  static constexpr int kMaxSplitK = 8;
  static constexpr int kStageBarrierBytes = 32;
  static constexpr int kBarrierBytes = kMaxStages * kStageBarrierBytes;

  constexpr int n_warpgroups() const { return tile_n / 64; }

  // One warpgroup would leave the SM half idle, so several interleave along K. This needs split-K.
  constexpr int k_warpgroups() const { return tile_n > 64 ? 1 : tile_m <= 48 ? 3 : 2; }
  constexpr int consumers() const { return n_warpgroups() * k_warpgroups(); }

  // Tiles with a small M are bound by unpacking, which is cheaper once x is reordered. That pays only where
  // a small M meets a large N.
  constexpr bool reorders_x() const { return tile_m <= (tile_n > 64 ? 80 : 16); }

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
  constexpr int shared_bytes(int stages, int groups) const {
    return kAlignment + pipeline_bytes(stages) + group_table_bytes(groups);  // The barriers come first.
  }
  constexpr int stages(int groups) const {
    int count = kMaxStages;
    while (shared_bytes(count, groups) > kSharedLimit) --count;
    return count -
           count % k_warpgroups();  // A warpgroup must see every phase of the barriers that it waits on.
  }

  // The split-K reduction reuses the pipeline's buffers: 16 n from each block, for each warp that this one
  // reduces.
  constexpr int reduction_bytes() const { return ceil_div(tile_n / 16, split_k) * split_k * 16 * tile_m * 4; }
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
               TILE(160, 128) TILE(160, 192)                  \
               TILE(192, 128) TILE(192, 192)                  \
               TILE(224, 128)                                 \
               TILE(256, 128)
// clang-format on

// Whether the kernel can address these operands. TMA takes only 16-byte aligned arrays.
inline bool wgmma_can_address(const MatmulProblem& p) {
  return is_aligned(p.x, 16) && is_aligned(p.codes, 16) && is_aligned(p.block_scales, 4) &&
         is_aligned(p.group_sizes, 4) && p.epilogue.has_aligned_elements();
}

cudaError_t load_wgmma();

// The tiling must be one that the planner accepts for the problem, and a float32 x must be split.
cudaError_t launch_wgmma(const MatmulProblem& problem, const WgmmaTiling& tiling, cudaStream_t stream);

}  // namespace nvfp4
