// What both roles of the transposed kernel know: its parameters, its tiles, and the layout of shared memory.
#pragma once

#include <cuda.h>

#include "kernels/common/m_tiles.cuh"
#include "kernels/transposed_sm90/transposed.h"

namespace nvfp4::transposed {

constexpr int kProducers = TransposedTiling::kProducers, kConsumers = 8;  // Warps.

// Named barriers. Number 0 is that of __syncthreads, and each producer adds its index to the second.
constexpr int kConsumersMeet = 1, kProducerTurns = 2;

struct Parameters {
  TransposedProblem problem;
  uint32_t k_tiles, stages, split_n;
  uint32_t results, partial_sums, group_table;  // Offsets in shared memory.
  uint64_t dy_layout;                           // Were it a constant, ptxas would rebuild it for each MMA.
  CUtensorMap dy, codes, dx;
};

template <int kM, int kK>
struct TileTraits {
  static constexpr TransposedTiling kTiling = {kM, kK};
  static constexpr int kTileM = kM, kTileK = kK, kMmas = kK / 128, kBlocks = kK / 16;
  static constexpr int kStageN = kTiling.stage_n(), kStageBytes = kTiling.stage_bytes();
  static constexpr int kCodes = kTiling.dy_bytes(), kScales = kCodes + kTiling.code_bytes();  // In a stage.
  static constexpr int kRemainders = kStageN * kBlocks * 2;  // From a scale's first term to its second.

  // Where a stage keeps the scales of one block of k for n = 16 x step + (2t, 2t + 1, 2t + 8, 2t + 9). Those
  // of two steps are adjacent.
  static __device__ uint32_t scales_at(uint32_t step, uint32_t block, uint32_t t) {
    return kScales + ((step / 2 * kBlocks + block) * 4 + t) * 16 + step % 2 * 8;
  }
};

// The factor that a stage's weights lack, which the accumulators get later.
struct Unit {
  float value;  // Negative where each scale has two terms.

  __device__ float scale() const { return fabsf(value); }
  __device__ bool is_exact() const { return value > 0; }
};

// Addresses in shared memory: the header, the stages, the tile of results, and the table of groups.
struct Shared {
  uint32_t base;

  __device__ uint32_t full(uint32_t stage) const { return base + stage * 32; }
  __device__ uint32_t empty(uint32_t stage) const { return full(stage) + 8; }
  __device__ uint32_t unit(uint32_t stage) const { return full(stage) + 16; }  // A Unit.
  __device__ uint32_t reduced() const { return full(TransposedTiling::kMaxStages); }
  __device__ uint32_t stages() const { return base + TransposedTiling::kHeaderBytes; }
};

struct PipelineState {
  uint32_t stage = 0, parity = 0;

  __device__ void advance(const Parameters& p, uint32_t step) {
    if ((stage += step) >= p.stages) stage -= p.stages, parity ^= 1;
  }
};

// The rows of dx that each group has. The whole grid calls this.
template <bool kAligned>
__device__ __forceinline__ MTiles<kAligned> m_tiles_of(const TransposedProblem& problem, int tile_m,
                                                       uint2* table) {
  MatmulProblem rows = {};
  rows.m = problem.m, rows.n = problem.k;
  rows.epilogue.y = problem.dx, rows.epilogue.y_type = problem.dx_type;
  rows.group_sizes = problem.group_sizes, rows.groups = problem.groups;
  return {rows, problem.groups != 0, tile_m, table};
}

struct Tile {
  MTile m;
  int k_begin;
};

// A block's tiles, and its share of each one's N. A cluster lies along x, and the grid's clusters along y.
template <class Traits>
class Scheduler {
 public:
  __device__ Scheduler(const Parameters& p, uint2* group_table)
      : p_(p), m_tiles_(m_tiles_of<true>(p.problem, Traits::kTileM, group_table)) {
    const uint32_t stages = ceil_div<uint32_t>(p.problem.n, Traits::kStageN);
    first_stage = stages * blockIdx.x / p.split_n;
    stage_count = stages * (blockIdx.x + 1) / p.split_n - first_stage;
  }

  // Tiles that run together share their rows of dy, which are far larger than their codes.
  template <class Visit>
  __device__ __forceinline__ void for_each_tile(Visit visit) const {
    const uint32_t m_count =
        p_.problem.groups ? m_tiles_.size() : ceil_div<uint32_t>(p_.problem.m, Traits::kTileM);
#pragma unroll 1
    for (uint32_t index = blockIdx.y; index < m_count * p_.k_tiles; index += gridDim.y) {
      visit(Tile{m_tiles_[index / p_.k_tiles], int(index % p_.k_tiles * Traits::kTileK)});
    }
  }

  uint32_t first_stage, stage_count;

 private:
  const Parameters& p_;
  const MTiles</*kAligned=*/true> m_tiles_;
};

}  // namespace nvfp4::transposed
