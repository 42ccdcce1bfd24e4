// What every role of the wgmma kernel knows: its parameters, its tiles, and its place in shared memory.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "kernels/problem.h"
#include "kernels/tiling.h"
#include "kernels/token_tiles.cuh"

namespace nvfp4::wgmma {

constexpr int kLineBytes = 128;  // A row of a swizzled box: 64 columns of x, or a chunk of codes.
constexpr int kReorderingWarps = 3;

enum NamedBarrier { kRingsRead = 1, kTurnsStored, kOwnSumsStored };  // Number 0 is that of __syncthreads.

// Each 64 bytes of these cost the first thread that reads them a cache miss, so they are in the order of use.
struct Parameters {
  uint32_t row_tiles, dense_token_tiles;
  uint32_t chunks_each, extra_chunks;  // How K is dealt to the blocks that split it.
  uint32_t chunk_ring;                 // Offset from the ring of x.
  uint32_t tile_tokens, stages, chunk_slots;
  uint8_t terms;  // Rows of x for each token: 2 for float32.
  uint8_t split;
  bool grouped;
  bool boxed_scales;  // TMA needs rows of scales that are a multiple of 16 bytes.
  MatmulProblem problem;
  uint64_t x_layout;  // Were it a constant, ptxas would spend two more instructions on it for each MMA.
  uint32_t group_table;
};

struct TensorMaps {
  CUtensorMap x, codes, block_scales;
};

template <int kTokens, int kWarpgroups>
struct Shape {
  static constexpr WgmmaTiling kTiling = {kTokens, kWarpgroups};
  static constexpr int kRows = kTiling.rows(), kRowWarps = kRows / 16;
  static constexpr int kTurns = kTiling.turns(), kConsumers = kTiling.consumers(), kWarps = 4 * kConsumers;
  static constexpr int kStageK = kTiling.stage_k(), kParts = kTiling.stages_per_chunk();
  static constexpr int kStageBytes = kTiling.x_stage_bytes(), kBoxBytes = kTokens * kLineBytes;
  static constexpr int kStageLines = kStageBytes / kBoxBytes;
  static constexpr int kChunkBytes = kTiling.chunk_bytes(), kCodeBytes = kRows * kChunkCodeBytes;
  static constexpr int kSums = kTokens / 2;
  static constexpr bool kReordersX = kTiling.reorders_x();
  static constexpr int kRingReaders = 32 * (kWarps + (kReordersX ? kReorderingWarps : 0));

  // The producer's warpgroup gives most of its registers to the consumers.
  static constexpr int kLaunchRegisters = 512 / (kConsumers + 1) / 8 * 8;
  static constexpr int kProducerRegisters = kReordersX ? 64 : kConsumers == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters =
      (kLaunchRegisters * (kConsumers + 1) - kProducerRegisters) / kConsumers / 8 * 8;

  // MMAs to a commit. Two batches of A operands are alive at a time, so fewer where registers are short.
  static constexpr int kBatch = kReordersX || kConsumerRegisters - kSums >= 80 ? 4 : 2;

  // Whether a batch's codes are read during the batch before. That hides shared memory's latency, but waits
  // for each chunk sooner: a loss where the ring is short, a stage is one batch, or x is slow to reorder.
  static constexpr bool kReadsAhead = kBatch == 4 && kTurns == 1 && kParts <= (kReordersX ? 1 : 2);
};

// A cluster lies along x, and the grid's clusters along y.
__device__ __forceinline__ uint32_t rank() { return blockIdx.x; }

// The first of this block's chunks in each tile, or with `later` = 1 the one after its last.
__device__ __forceinline__ uint32_t first_chunk(const Parameters& p, uint32_t later = 0) {
  const uint32_t share = rank() + later;
  return share * p.chunks_each + min(share, p.extra_chunks);
}

__device__ __forceinline__ uint32_t chunk_count(const Parameters& p) {
  return first_chunk(p, 1) - first_chunk(p);
}

struct Tile {
  TokenTile tokens;
  int first_row;
};

// A block's tiles. Every role walks them in step.
template <class S>
class Schedule {
  // Tiles are ordered in bands of this many token tiles, so that those in flight share x and weights in L2.
  static constexpr uint32_t kBand = 4;

 public:
  __device__ Schedule(const Parameters& p, uint2* group_table)
      : p_(p),
        token_tiles_(p.problem, p.grouped, p.tile_tokens, group_table),
        count_(p.grouped ? token_tiles_.size() : p.dense_token_tiles) {}

  __device__ bool has(uint32_t index) const { return index < count_ * p_.row_tiles; }

  // A whole warp calls this, with one index.
  __device__ __forceinline__ Tile operator[](uint32_t index) const {
    uint32_t token_tile = 0, row_tile = index;
    if (count_ > 1) {
      const uint32_t band = index / (kBand * p_.row_tiles) * kBand, height = min(kBand, count_ - band);
      const uint32_t within = index - band * p_.row_tiles;
      token_tile = band + within % height, row_tile = within / height;
    }
    return {token_tiles_[token_tile], int(row_tile * S::kRows)};
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_tile(Visit visit) const {
#pragma unroll 1
    for (uint32_t index = blockIdx.y; has(index); index += gridDim.y) visit((*this)[index]);
  }

 private:
  const Parameters& p_;
  const TokenTiles token_tiles_;
  const uint32_t count_;
};

// Shared memory holds the barriers, the ring of x, the ring of weights and the table of groups. `ring` is the
// address of the second. A stage's barriers lie at these offsets from its first.
constexpr uint32_t kFull = 0, kEmpty = 8, kReordered = 16;

__device__ __forceinline__ uint32_t stage_barriers(uint32_t ring, uint32_t stage) {
  return ring - WgmmaTiling::kBarrierBytes + stage * WgmmaTiling::kStageBarrierBytes;
}

__device__ __forceinline__ uint32_t inbox_barrier(uint32_t ring) { return stage_barriers(ring, 0) + 24; }

// Where plain copies bring the scales, every lane that read them has to release their stage.
__device__ __forceinline__ uint32_t releasing_lanes(const Parameters& p) { return p.boxed_scales ? 1 : 32; }

// A place in the rings.
struct Cursor {
  uint32_t stage = 0, chunk_slot = 0, parity = 0;

  __device__ void next_stage(const Parameters& p, uint32_t step = 1) {
    if ((stage += step) >= p.stages) stage -= p.stages, parity ^= 1;
  }
  __device__ void next_chunk(const Parameters& p, uint32_t step = 1) {
    if ((chunk_slot += step) >= p.chunk_slots) chunk_slot -= p.chunk_slots;
  }
};

}  // namespace nvfp4::wgmma
