// The kernel for the transposed product, and how it tiles a problem. The planner reads this file too.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/common/tensor_core.h"

namespace nvfp4 {

// dx = dy * dequantize(w), the gradient of a MatmulProblem's x. Groups are as they are there, and so are the
// weight's arrays. Each may start at any byte.
struct TransposedProblem {
  int64_t m, n, k;
  const void* dy;               // [m, n], bfloat16
  const uint8_t* codes;         // [groups, n, k / 2]
  const uint8_t* block_scales;  // [groups, n, k / 16]
  const float* row_scales;      // [groups, n]
  void* dx;                     // [m, k]
  DType dx_type;                // bfloat16 or float32
  const int32_t* group_sizes;
  int groups;
};

struct TransposedTiling {
  int tile_m;
  int tile_k;    // 128 or 256: one or two MMAs for each warpgroup.
  int split_n;   // Blocks in a cluster that split one tile's N: 1 to 8.
  int clusters;  // In the grid. Where N is split there is one for each tile.

  template <class Visit>
  void for_each_field(Visit visit) {
    visit("tile_m", tile_m), visit("tile_k", tile_k), visit("split_n", split_n), visit("clusters", clusters);
  }

  static constexpr int kStepK = 64;  // K is a multiple of this, so that scales load as words.
  static constexpr int kStepN = 8;   // N is a multiple of this, so that TMA can address the rows of dy.
  static constexpr int kSharedLimit = 232448;
  static constexpr int kHeaderBytes = 1024;  // The barriers, padded to the alignment of TMA's swizzle.
  static constexpr int kProducers = 4;       // Warps. Each needs a stage of its own.
  static constexpr int kMaxStages = 8;
  static constexpr int kMaxSplitN = 8;

  // A pipeline stage holds dy, the codes, and four bytes for each block scale.
  constexpr int stage_n() const { return tile_m <= (tile_k == 128 ? 128 : 64) ? 128 : 64; }
  constexpr int dy_bytes() const { return tile_m * stage_n() * 2; }
  constexpr int code_bytes() const { return stage_n() * tile_k / 2; }
  constexpr int stage_bytes() const { return dy_bytes() + code_bytes() + stage_n() * tile_k / 16 * 4; }

  // A tile of bfloat16 results waits in shared memory for its stores.
  constexpr int result_bytes() const { return tile_m * tile_k * 2; }

  // Where N is split, a block sums its share of the tile's rows, eight at a time, in float32.
  constexpr int share_bytes() const { return ceil_div(tile_m / 8, split_n) * 8 * tile_k * 4; }

  // What follows the stages: the results or, where N is split, the other blocks' partial sums. The block's
  // own and its results then reuse the stages.
  constexpr int epilogue_bytes() const {
    return split_n > 1 ? (split_n - 1) * share_bytes() : result_bytes();
  }

  constexpr int shared_bytes(int stages, int groups) const {
    return kHeaderBytes + stages * stage_bytes() + epilogue_bytes() + group_table_bytes(groups);
  }
  constexpr int stages(int groups) const {
    const int count = (kSharedLimit - shared_bytes(0, groups)) / stage_bytes();
    return count < kMaxStages ? count : kMaxStages;
  }
};

// The (tile_m, tile_k) that are compiled.
// clang-format off
#define NVFP4_TRANSPOSED_TILES(TILE)                                         \
  TILE(16, 128)  TILE(32, 128)  TILE(64, 128)  TILE(96, 128) TILE(128, 128)  \
  TILE(160, 128) TILE(192, 128) TILE(224, 128) TILE(256, 128)                \
  TILE(16, 256)  TILE(32, 256)  TILE(48, 256)  TILE(64, 256) TILE(80, 256)   \
  TILE(96, 256)  TILE(128, 256)
// clang-format on

cudaError_t load_transposed();

// The tiling must be one that the planner accepts for the problem.
cudaError_t launch_transposed(const TransposedProblem& problem, const TransposedTiling& tiling,
                              cudaStream_t stream);

}  // namespace nvfp4
