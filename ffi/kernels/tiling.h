// How the tensor-core kernels cut a problem, and the shared memory that each cut needs.
//
// The planner and the kernels both read this file, so they cannot disagree. It needs no CUDA.
#pragma once

#include <cstdint>

#include "kernels/problem.h"

namespace nvfp4 {

// Weights travel in chunks of this many columns: one 128-byte line of codes and 16 bytes of scales a row.
constexpr int kChunkK = 256;
constexpr int kChunkCodeBytes = kChunkK / 2;
constexpr int kChunkScaleBytes = kChunkK / 16;
constexpr int kChunkRowBytes = kChunkCodeBytes + kChunkScaleBytes;

constexpr int kMaxGroups = 1024;  // A block keeps two integers a group in shared memory.

template <class T>
constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

// `groups` is 0 for a dense product.
constexpr int group_table_bytes(int groups) { return groups ? ceil_div(8 * (groups + 1), 16) * 16 : 0; }

// A tensor core sees float32 x as two bfloat16 terms: its high bits and the remainder.
constexpr int terms_of(DType x_type) { return x_type == DType::kF32 ? 2 : 1; }

struct MmaTiling {
  int tokens;      // Rows of x that share one reading of the weight: 2, 4, 8, 16 or 32.
  int warps;       // In a block.
  int k_warps;     // How many of them split K; a power of two. The rest split the pass's tiles.
  int pass_tiles;  // Tiles of 16 weight rows between two reductions.
  int split;       // Blocks in a cluster, which split K further: 1, or 2 on SM90 with one pass and no groups.
  int clusters;    // That share out the weight's rows. A dense product has this many for each tile of tokens.

  static constexpr int kStepK = 32;  // K is a multiple of this: what a lane loads at once.
  static constexpr int kTileRows = 16;
  static constexpr int kCellBytes = 128;  // A tile's sums for two tokens.
  static constexpr int kBarrierBytes = 16;

  // A warp's chunk of x takes 32 registers for each term of 8 tokens. Past one, an SM has room for 8 warps.
  static constexpr int max_tokens(DType x_type) { return 32 / terms_of(x_type); }
  static constexpr int resident_warps(int tokens, DType x_type) {
    return tokens <= 8 && x_type != DType::kF32 ? 16 : 8;
  }

  constexpr int tile_sum_bytes() const { return tokens / 2 * kCellBytes; }
  constexpr int buffer_bytes(DType x_type) const { return warps * tokens * kChunkK * size_of(x_type); }
  constexpr int partial_bytes() const { return pass_tiles * k_warps * tile_sum_bytes(); }
  constexpr int inbox_bytes() const { return split > 1 ? pass_tiles * tile_sum_bytes() + kCellBytes : 0; }
  constexpr int affine_bytes() const { return pass_tiles * kTileRows * 8; }
  constexpr int shared_bytes(DType x_type, int groups) const {
    return buffer_bytes(x_type) + partial_bytes() + inbox_bytes() + affine_bytes() + kBarrierBytes +
           group_table_bytes(groups);
  }
};

struct WgmmaTiling {
  int tokens;      // Rows of x in a tile. A float32 row counts twice.
  int warpgroups;  // That a tile's weight rows are dealt to, 64 each.
  int split;       // Blocks in a cluster that split one tile's K: 1 to 8.
  int clusters;    // In the grid. With split > 1 there is one for each tile.

  static constexpr int kStepK = 64;  // K is a multiple of this: one swizzled line of x.
  static constexpr int kSharedLimit = 232448;
  static constexpr int kAlignment = 1024;  // Of a tile under TMA's 128-byte swizzle.
  static constexpr int kMaxStages = 8;
  static constexpr int kMaxSplit = 8;
  static constexpr int kStageBarrierBytes = 32;
  static constexpr int kBarrierBytes = kMaxStages * kStageBarrierBytes;

  constexpr int rows() const { return 64 * warpgroups; }

  // One warpgroup would leave the SM half idle, so several take turns at its chunks. This needs split K.
  constexpr int turns() const { return warpgroups > 1 ? 1 : tokens <= 48 ? 3 : 2; }
  constexpr int consumers() const { return warpgroups * turns(); }

  // Narrow tiles are bound by unpacking, which is cheaper once x is reordered. That pays only where few
  // tokens meet many rows.
  constexpr bool reorders_x() const { return tokens <= (warpgroups > 1 ? 80 : 16); }

  // Columns of x in a stage. Wide tiles take a chunk in several stages, so that the ring stays deep.
  constexpr int stage_k() const {
    if (warpgroups == 1 || tokens <= (warpgroups == 2 ? 64 : 48)) return kChunkK;
    return tokens <= 128 ? 128 : 64;
  }
  constexpr int stages_per_chunk() const { return kChunkK / stage_k(); }
  constexpr int x_stage_bytes() const { return tokens * stage_k() * 2; }
  constexpr int chunk_bytes() const { return rows() * kChunkRowBytes; }

  // A chunk of weights arrives with its first stage of x and is free after its last.
  constexpr int chunk_slots(int stages) const { return ceil_div(stages - 1, stages_per_chunk()) + 1; }
  constexpr int ring_bytes(int stages) const {
    return stages * x_stage_bytes() + chunk_slots(stages) * chunk_bytes();
  }
  constexpr int shared_bytes(int stages, int groups) const {
    return kAlignment + ring_bytes(stages) + group_table_bytes(groups);  // The barriers come first.
  }
  constexpr int stages(int groups) const {
    int count = kMaxStages;
    while (shared_bytes(count, groups) > kSharedLimit) --count;
    return count - count % turns();  // A warpgroup must see every phase of the barriers that it waits on.
  }

  // With split K the rings take the sums in the end: 16 rows from each block, for each warp that this owns.
  constexpr int inbox_bytes() const { return ceil_div(4 * warpgroups, split) * split * 16 * tokens * 4; }
};

// The (tokens, warpgroups) that are compiled. Registers bound their product.
// clang-format off
#define NVFP4_WGMMA_TILES(TILE)                         \
  TILE(16, 1) TILE(16, 2)  TILE(16, 3)  TILE(16, 4)     \
  TILE(32, 1) TILE(32, 2)  TILE(32, 3)  TILE(32, 4)     \
  TILE(48, 1) TILE(48, 2)  TILE(48, 3)  TILE(48, 4)     \
  TILE(64, 1) TILE(64, 2)  TILE(64, 3)  TILE(64, 4)     \
  TILE(80, 1) TILE(80, 2)  TILE(80, 3)  TILE(80, 4)     \
              TILE(96, 2)  TILE(96, 3)  TILE(96, 4)     \
              TILE(112, 2) TILE(112, 3) TILE(112, 4)    \
              TILE(128, 2) TILE(128, 3) TILE(128, 4)    \
              TILE(144, 2) TILE(144, 3)                 \
              TILE(160, 2) TILE(160, 3)                 \
              TILE(192, 2) TILE(192, 3)                 \
              TILE(224, 2)                              \
              TILE(256, 2)
// clang-format on

}  // namespace nvfp4
