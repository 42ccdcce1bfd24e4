// The FP8 kernels, and how they tile a problem. The planner reads this file too, so the two cannot disagree.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/problem.h"
#include "kernels/common/tensor_core.h"

namespace nvfp4 {

struct Fp8Tiling {
  int tile_m;    // Rows of x in a tile.
  int tile_n;    // Rows of weights in a tile: 64 for each warpgroup.
  int split_k;   // Blocks in a cluster that split one tile's K: 1 to 8.
  int clusters;  // In the grid. With split-K there is one for each tile.

  template <class Visit>
  void for_each_field(Visit visit) {
    visit("tile_m", tile_m), visit("tile_n", tile_n), visit("split_k", split_k), visit("clusters", clusters);
  }

  static constexpr int kStepK = 64;    // K is a multiple of this: a scale block for each lane of a quad.
  static constexpr int kStageK = 128;  // One swizzled line of x.
  static constexpr int kMaxStages = 12;
  static constexpr int kMaxSplitK = 8;
  static constexpr int kSharedLimit = 232448;

  // Shared memory holds, in this order, the barriers, the table of magnitudes, the stages of x, the slots for
  // chunks of weights, each warpgroup's slab for the epilogue, two tiles' scales, and the table of groups.
  static constexpr int kBarrierBytes = 1024;  // Keeps the stages aligned for TMA's swizzle.
  static constexpr int kTableBytes = 128 * 128;
  static constexpr int kSlabBytes = 32 * 68 * 4;

  constexpr int consumers() const { return tile_n / 64; }
  constexpr int stage_bytes() const { return tile_m * kStageK; }
  constexpr int chunk_bytes() const { return tile_n * kChunkRowBytes; }
  constexpr int scales_bytes() const { return 32 + tile_m * 4 + tile_n * 8; }

  // A chunk of weights arrives with the first of its two stages of x, and is free after the second.
  static constexpr int chunk_slots(int stages) { return stages / 2 + 1; }
  constexpr int pipeline_bytes(int stages) const {
    return stages * stage_bytes() + chunk_slots(stages) * chunk_bytes();
  }
  constexpr int shared_bytes(int stages, int groups) const {
    return kBarrierBytes + kTableBytes + pipeline_bytes(stages) + consumers() * kSlabBytes +
           2 * scales_bytes() + group_table_bytes(groups);
  }
  constexpr int stages(int groups) const {
    int count = kMaxStages;
    while (shared_bytes(count, groups) > kSharedLimit) count -= 2;
    return count;
  }

  // With split-K, each block receives all blocks' sums for its own fragments of eight m, in its pipeline's
  // buffers.
  constexpr int fragments_each() const { return ceil_div(tile_m / 8, split_k); }
  constexpr int reduction_bytes() const { return split_k * fragments_each() * 8 * tile_n * 4; }
};

// The (tile_m, tile_n) that are compiled. Registers bound their product.
// clang-format off
#define NVFP4_FP8_TILES(TILE)   \
  TILE(16, 128)                 \
  TILE(32, 128)                 \
  TILE(64, 128)  TILE(64, 192)  \
  TILE(96, 128)                 \
  TILE(128, 128) TILE(128, 192) \
  TILE(176, 128)                \
  TILE(256, 128)
// clang-format on

// x between the two kernels, gathered and normalized.
struct Fp8Rows {
  uint8_t* values;  // [m, k], E4M3, 16-byte aligned. Each 64 bytes are a 4 x 4 matrix of words, transposed.
  float* scales;    // [m]
  const float* given_scales;  // [m], or null. A device that has only part of each row is told their scales.
};

cudaError_t load_fp8_quantize();
cudaError_t load_fp8();

cudaError_t launch_fp8_quantize(const MatmulProblem& problem, Fp8Rows x, cudaStream_t stream);

// Must come right after launch_fp8_quantize, with a tiling that the planner accepts for the problem.
cudaError_t launch_fp8(const MatmulProblem& problem, Fp8Rows x, const Fp8Tiling& tiling, cudaStream_t stream);

}  // namespace nvfp4
