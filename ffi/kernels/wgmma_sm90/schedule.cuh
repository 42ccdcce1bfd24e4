// What every role of the wgmma kernel knows: its parameters, its tiles, and the layout of shared memory.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "kernels/common/m_tiles.cuh"
#include "kernels/wgmma_sm90/wgmma.h"

namespace nvfp4::wgmma {

constexpr int kLineBytes = WgmmaTiling::kLineBytes;
constexpr int kReorderingWarps = 3;

// Number 0 is that of __syncthreads.
enum NamedBarrier { kMainloopDone = 1, kWarpgroupPartialsStored, kBlockPartialsStored };

// Each 64 bytes of these cost the first thread that reads them a cache miss, so they are in the order of use.
struct Parameters {
  uint32_t n_tiles, dense_m_tiles;
  uint32_t chunks_each, extra_chunks;       // How K is divided among the blocks that split it.
  uint32_t weight_buffers;                  // Offset from the buffers of x.
  uint32_t tile_rows, stages, chunk_slots;  // A tile has tile_m / terms rows of y.
  uint8_t terms;                            // Rows of x for each row of y: 2 for float32.
  uint8_t split_k;
  bool grouped;
  bool scales_by_tma;  // TMA needs each row of scales to be 16-byte aligned.
  bool stores_words;   // y has x's 16-bit type, and each of its rows is 4-byte aligned.
  MatmulProblem problem;
  uint64_t x_layout;  // Were it a constant, ptxas would spend two more instructions on it for each MMA.
  uint32_t group_table;
};

struct TensorMaps {
  CUtensorMap x, codes, block_scales;
};

// A tile's constants at compile time.
template <int kM, int kN>
struct TileTraits {
  static constexpr WgmmaTiling kTiling = {kM, kN};
  static constexpr int kTileN = kN, kNWarps = kN / 16;
  static constexpr int kKWarpgroups = kTiling.k_warpgroups();
  static constexpr int kConsumers = kTiling.consumers(), kConsumerWarps = 4 * kConsumers;
  static constexpr int kStageK = kTiling.stage_k(), kChunkStages = kTiling.stages_per_chunk();
  static constexpr int kStageBytes = kTiling.x_stage_bytes(), kStageLines = kTiling.stage_lines();
  static constexpr int kBoxBytes = kM * kLineBytes;
  static constexpr int kChunkBytes = kTiling.chunk_bytes(), kCodeBytes = kN * kChunkCodeBytes;
  static constexpr int kAccumulators = kM / 2;
  static constexpr bool kReordersX = kTiling.reorders_x();
  static constexpr int kPipelineReaders = 32 * (kConsumerWarps + (kReordersX ? kReorderingWarps : 0));

  // The producer's warpgroup gives most of its registers to the consumers.
  static constexpr int kLaunchRegisters = 512 / (kConsumers + 1) / 8 * 8;
  static constexpr int kProducerRegisters = kReordersX ? 64 : kConsumers == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters =
      (kLaunchRegisters * (kConsumers + 1) - kProducerRegisters) / kConsumers / 8 * 8;

  // MMAs to a commit. Two batches of A operands are alive at a time, so fewer where registers are short.
  static constexpr int kBatch = kReordersX || kConsumerRegisters - kAccumulators >= 80 ? 4 : 2;

  // Whether a batch's codes are read during the batch before. That hides shared memory's latency, but waits
  // for each chunk sooner: a loss where the pipeline is short, a stage is one batch, or x is slow to reorder.
  static constexpr bool kReadsAhead =
      kBatch == 4 && kKWarpgroups == 1 && kChunkStages <= (kReordersX ? 1 : 2);
};

// A cluster lies along x, and the grid's clusters along y.
__device__ __forceinline__ uint32_t cluster_rank() { return blockIdx.x; }

// The first chunk of each tile that the block of this rank takes.
__device__ __forceinline__ uint32_t first_chunk(const Parameters& p, uint32_t rank) {
  return rank * p.chunks_each + min(rank, p.extra_chunks);
}
__device__ __forceinline__ uint32_t chunk_begin(const Parameters& p) {
  return first_chunk(p, cluster_rank());
}
__device__ __forceinline__ uint32_t chunk_end(const Parameters& p) {
  return first_chunk(p, cluster_rank() + 1);
}
__device__ __forceinline__ uint32_t chunk_count(const Parameters& p) { return chunk_end(p) - chunk_begin(p); }

struct Tile {
  MTile m;
  int n_begin;
};

// A block's tiles. Every role visits them in the same order.
template <class Traits>
class Scheduler {
  // Tiles are ordered in bands of this many along M, so that those in flight share x and weights in L2.
  static constexpr uint32_t kBand = 4;

 public:
  __device__ Scheduler(const Parameters& p, uint2* group_table)
      : p_(p),
        m_tiles_(p.problem, p.grouped, p.tile_rows, group_table),
        m_count_(p.grouped ? m_tiles_.size() : p.dense_m_tiles) {}

  __device__ bool has(uint32_t index) const { return index < m_count_ * p_.n_tiles; }

  // A whole warp calls this, with one index.
  __device__ __forceinline__ Tile operator[](uint32_t index) const {
    uint32_t m_tile = 0, n_tile = index;
    if (m_count_ > 1) {
      const uint32_t band = index / (kBand * p_.n_tiles) * kBand, height = min(kBand, m_count_ - band);
      const uint32_t within = index - band * p_.n_tiles;
      m_tile = band + within % height, n_tile = within / height;
    }
    return {m_tiles_[m_tile], int(n_tile * Traits::kTileN)};
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_tile(Visit visit) const {
#pragma unroll 1
    for (uint32_t index = blockIdx.y; has(index); index += gridDim.y) visit((*this)[index]);
  }

 private:
  const Parameters& p_;
  const MTiles</*kAligned=*/true> m_tiles_;
  const uint32_t m_count_;
};

// Shared memory holds the barriers, the stages of x, the slots for chunks of weights, and the table of
// groups. `buffers` is the address of the second. A stage's barriers lie at these offsets from its first.
constexpr uint32_t kFull = 0, kEmpty = 8, kReordered = 16;

__device__ __forceinline__ uint32_t stage_barriers(uint32_t buffers, uint32_t stage) {
  return buffers - WgmmaTiling::kBarrierBytes + stage * WgmmaTiling::kStageBarrierBytes;
}

__device__ __forceinline__ uint32_t reduction_barrier(uint32_t buffers) {
  return stage_barriers(buffers, 0) + 24;
}

// Where cp.async brings the scales, every lane that read them has to release their stage.
__device__ __forceinline__ uint32_t releasing_lanes(const Parameters& p) { return p.scales_by_tma ? 1 : 32; }

struct PipelineState {
  uint32_t stage = 0, chunk_slot = 0, parity = 0;

  __device__ void next_stage(const Parameters& p, uint32_t step = 1) {
    if ((stage += step) >= p.stages) stage -= p.stages, parity ^= 1;
  }
  __device__ void next_chunk(const Parameters& p, uint32_t step = 1) {
    if ((chunk_slot += step) >= p.chunk_slots) chunk_slot -= p.chunk_slots;
  }
};

}  // namespace nvfp4::wgmma
