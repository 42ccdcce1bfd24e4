// What every role of the FP8 kernel knows: its parameters, its tiles, and its place in the pipeline.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "kernels/common/m_tiles.cuh"
#include "kernels/fp8_sm90/fp8.h"

namespace nvfp4::fp8 {

struct Parameters {
  uint32_t n_tiles, dense_m_tiles;
  uint32_t first_n_tile[kMaxWeights];  // Of each result. Those that the call lacks have n_tiles.
  uint32_t chunks_each, extra_chunks;  // How K is divided among the blocks that split it.
  uint32_t split_k, fragments_each, stages;
  uint32_t weight_slots, weight_slots_end, slabs, tile_scales, group_table;  // Offsets in shared memory.
  bool grouped, gated;
  bool codes_by_tma, scales_by_tma;  // TMA needs each row to be 16-byte aligned.
  bool stores_vectors;               // Each row of the results and the residual is 16-byte aligned.
  bool stores_rounded;               // They are also bfloat16, and a gate is SiLU with no residual.
  uint64_t x_layout;  // Were it a constant, ptxas would spend two more instructions on it for each MMA.
  uint32_t sixteen;   // Were it a constant, ptxas would shift in place of multiplying by it.
  const float* x_scales;
  MatmulProblem problem;
};

struct TensorMaps {
  CUtensorMap x, codes[kMaxWeights], block_scales[kMaxWeights];
};

// A tile's constants at compile time.
template <int kM, int kN>
struct TileTraits {
  static constexpr Fp8Tiling kTiling = {kM, kN};
  static constexpr int kTileM = kM, kTileN = kN, kHalfN = kN / 2;
  static constexpr int kConsumers = kTiling.consumers(), kConsumerWarps = 4 * kConsumers;
  static constexpr int kStageBytes = kTiling.stage_bytes();
  static constexpr int kChunkBytes = kTiling.chunk_bytes(), kCodeBytes = kN * kChunkCodeBytes;
  static constexpr int kAccumulators = kM / 2, kScalesBytes = kTiling.scales_bytes();

  // The producer's warpgroup gives most of its registers to the consumers.
  static constexpr int kProducerRegisters = kConsumers == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 232 : 160;

  // MMAs to a commit. Two batches of A operands are alive at a time, so fewer where registers are short.
  static constexpr int kBatch = kConsumerRegisters - kAccumulators * 3 / 2 >= 80 ? 4 : 2;
  static constexpr bool kHasWideTotals = kConsumerRegisters - kAccumulators * 2 >= 80;
};

// Offsets in shared memory.
constexpr uint32_t kTable = Fp8Tiling::kBarrierBytes, kStages = kTable + Fp8Tiling::kTableBytes;
constexpr uint32_t kReductionBarrier = 16 * Fp8Tiling::kMaxStages;

// Number 0 is that of __syncthreads. Each warpgroup has its own for its slab.
enum NamedBarrier { kScalesLoaded = 1, kFirstSlabBarrier };
constexpr int kScalesThreads = 96;  // The producer's warpgroup, but for its first warp.

// A cluster lies along x, and the grid's clusters along y. The block of rank r takes the chunks of K from
// first_chunk(r) to first_chunk(r + 1).
__device__ __forceinline__ uint32_t cluster_rank() { return blockIdx.x; }
__device__ __forceinline__ uint32_t first_chunk(const Parameters& p, uint32_t rank) {
  return rank * p.chunks_each + min(rank, p.extra_chunks);
}

// threadIdx.x, read anew. What derives from it is then not hoisted into a register that the main loop needs.
__device__ __forceinline__ uint32_t fresh_thread_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// A tile's weights come in two halves: the same n of gate and of up, or else consecutive n of one weight.
struct Half {
  int weight, n_begin;
};

template <class Traits>
struct Tile {
  MTile m;
  Half first;

  __device__ Half half(const Parameters& p, int h) const {
    return p.gated ? Half{h, first.n_begin} : Half{first.weight, first.n_begin + h * Traits::kHalfN};
  }
};

// Those of a tile's m that a block stores.
struct RowRange {
  int begin, size;
};

// What a tile's epilogue needs beside its sums. There are two, for every other tile, so that one is filled
// while the other is read.
template <class Traits>
struct TileScales {
  Tile<Traits> tile;
  alignas(16) float rows[Traits::kTileM];
  ColumnOperands columns[Traits::kTileN];

  static __device__ TileScales& of(const Parameters& p, uint32_t shared, bool odd) {
    static_assert(sizeof(TileScales) == Traits::kScalesBytes);
    return shared_at<TileScales>(shared + p.tile_scales + odd * Traits::kScalesBytes);
  }
};

// A block's tiles. Every role visits them in the same order.
template <class Traits>
class Scheduler {
  // Tiles are ordered in bands of this many along M, so that those in flight share x and weights in L2.
  static constexpr uint32_t kBand = 4;

 public:
  __device__ Scheduler(const Parameters& p, uint2* group_table)
      : p_(p), m_tiles_(p.problem, p.grouped, Traits::kTileM, group_table) {}

  template <class Visit>
  __device__ __forceinline__ void for_each_index(Visit visit) const {
#pragma unroll 1
    for (uint32_t index = blockIdx.y; index < m_count() * p_.n_tiles; index += gridDim.y) visit(index);
  }

  // A whole warp calls this, with one index.
  __device__ __forceinline__ Tile<Traits> operator[](uint32_t index) const {
    const uint32_t band = index / (kBand * p_.n_tiles) * kBand, height = min(kBand, m_count() - band);
    const uint32_t within = index - band * p_.n_tiles, n_tile = within / height;
    const int weight = (n_tile >= p_.first_n_tile[1]) + (n_tile >= p_.first_n_tile[2]);
    const int n_begin = (n_tile - p_.first_n_tile[weight]) * (p_.gated ? Traits::kHalfN : Traits::kTileN);
    return {m_tiles_[band + within % height], {weight, n_begin}};
  }

 private:
  __device__ uint32_t m_count() const { return p_.grouped ? m_tiles_.size() : p_.dense_m_tiles; }

  const Parameters& p_;
  const MTiles</*kAligned=*/false, /*kFused=*/true> m_tiles_;
};

// A role's place in the pipeline. A chunk takes two consecutive stages of x and one slot of weights. Each
// stage has a barrier for when it is full, and one for when it is empty.
template <class Traits>
class Pipeline {
 public:
  __device__ Pipeline(const Parameters& p, uint32_t shared) : p_(p), shared_(shared), slot_(p.weight_slots) {}

  __device__ uint32_t full(int half) const { return shared_ + barriers_ + 16 * half; }
  __device__ uint32_t empty(int half) const { return full(half) + 8; }
  __device__ uint32_t parity() const { return parity_; }
  __device__ uint32_t stage() const { return barriers_ / 16; }
  __device__ uint32_t x_in_vectors() const { return barriers_ * (Traits::kStageBytes / 256); }
  __device__ uint32_t weights() const { return shared_ + slot_; }

  __device__ void advance() {
    if ((barriers_ += 32) == 16 * p_.stages) barriers_ = 0, parity_ ^= 1;
    if ((slot_ += Traits::kChunkBytes) == p_.weight_slots_end) slot_ = p_.weight_slots;
  }

 private:
  const Parameters& p_;
  const uint32_t shared_;
  uint32_t slot_, barriers_ = 0, parity_ = 0;
};

}  // namespace nvfp4::fp8
