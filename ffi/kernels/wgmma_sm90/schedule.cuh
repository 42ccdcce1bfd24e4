// What every role of the wgmma kernel knows: its parameters, its tiles, and the layout of shared memory.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <type_traits>

#include "kernels/common/m_tiles.cuh"
#include "kernels/wgmma_sm90/wgmma.h"

namespace nvfp4::wgmma {

constexpr int kLineBytes = WgmmaTiling::kLineBytes, kStripRows = WgmmaTiling::kStripRows;
constexpr int kReorderingWarps = 3;

// Keeps the compiler from deriving anything from this value earlier, where registers are short.
__device__ __forceinline__ uint32_t from_here(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Keeps a value that the whole warp shares in a uniform register, or ptxas would derive it again in loops.
__device__ __forceinline__ uint32_t in_register(uint32_t value) { return __shfl_sync(~0u, value, 0); }

// Number 0 is that of __syncthreads.
enum NamedBarrier { kMainloopDone = 1, kPartialsStored };

// How a lane stores its two adjacent results. The first two need each row of y to be aligned for that.
enum class Stores : uint8_t {
  kWords,  // y has x's 16-bit type, and so has any residual.
  kFloatPairs,
  kElements,
};

// The cases that have an epilogue of their own.
enum class Unrolled : uint8_t { kWords, kWordsWithResidual, kGatedWords, kFloatPairs, kNone };

// Each 64 bytes of these cost the first thread that reads them a cache miss, so they are in the order of use.
// The producer's are whole words, since narrower ones would be unpacked into its few registers.
struct Parameters {
  uint32_t n_tiles, dense_m_tiles;       // n_tiles leaves out the tail's.
  uint32_t tail_tiles;                   // Over all of M.
  uint32_t first_tile[kMaxWeights - 1];  // Of each further result, along N.
  uint32_t chunks, chunks_each;          // Of all K, and the fewest of a block that splits it.
  uint32_t weight_buffers;               // Offset from the buffers of x.
  uint32_t stages, chunk_slots;
  uint32_t m;
  uint32_t tile_rows;        // A tile has tile_m / terms rows of y.
  uint32_t rank_reciprocal;  // 2^15 / ranks, rounded up.
  uint32_t extra_chunks;     // The ranks that have one more than chunks_each.
  uint32_t terms;            // Rows of x for each row of y: 2 for float32.
  uint32_t split_k, ranks, tail_own, tail_shared, peer_batches;
  uint32_t strip_columns;  // Of y: 64, or 32 where a strip is half gate and half up.
  uint32_t forms;
  uint32_t scales_by_tma;  // TMA needs each row of scales to be 16-byte aligned.
  bool two_rows;           // Whether a fragment leaves a lane two rows of y.
  Stores stores;
  Unrolled unrolled;
  uint8_t prefetched_maps[kMaxWeights];  // Those that blocks use first.
  uint64_t x_layout;  // Were it a constant, ptxas would spend two more instructions on it for each MMA.
  uint8_t* scratch;
  uint64_t raised;    // The value of a raised flag.
  uint32_t received;  // The offset of the partial sums from the buffers of x, or 0 if they reuse those.
  uint32_t block_scratch_bytes, group_table;
  float gate_linear, gate_cubic;  // An activation is g / (1 + 2^(linear g + cubic g^3)).
  MatmulProblem problem;
};

// A tensor map has one size of box. These are for the whole tiles of each weight. A product with a tail has
// one result, so two weights at most, and the maps of the tail's own and shared strips follow theirs.
constexpr uint32_t kOwnMaps = 2, kSharedMaps = 4;
struct TensorMaps {
  CUtensorMap x;
  struct Weight {
    CUtensorMap codes, block_scales;
  } weights[kSharedMaps + 2];
};

// A tile's constants at compile time.
template <class Element, int kM, int kN, bool kHasGroups>
struct TileTraits {
  using T = Element;
  static constexpr bool kGrouped = kHasGroups;  // Such a kernel never splits K, and has no tail.
  static constexpr WgmmaTiling kTiling = {kM, kN};
  static constexpr int kStrips = kTiling.n_warpgroups(), kNWarps = kN / 16;
  static constexpr int kKWarpgroups = kTiling.k_warpgroups();
  static constexpr int kConsumers = kTiling.consumers(), kConsumerWarps = 4 * kConsumers;
  static constexpr int kThreads = 128 * (kConsumers + 1);
  static constexpr int kStageK = kTiling.stage_k(), kChunkStages = kTiling.stages_per_chunk();
  static constexpr int kStageBytes = kTiling.x_stage_bytes(), kStageLines = kTiling.stage_lines();
  static constexpr int kBoxBytes = kM * kLineBytes;
  static constexpr int kChunkBytes = kTiling.chunk_bytes(), kCodeBytes = kN * kChunkCodeBytes;
  static constexpr int kAccumulators = kM / 2, kFragments = kM / 8;
  static constexpr bool kReordersX = kTiling.reorders_x(), kCanGather = kGrouped && kTiling.can_gather();
  static constexpr int kPipelineReaders = 32 * (kConsumerWarps + (kReordersX ? kReorderingWarps : 0));

  // The producer's warpgroup gives most of its registers to the consumers.
  static constexpr int kLaunchRegisters = 512 / (kConsumers + 1) / 8 * 8;
  static constexpr int kProducerRegisters = kReordersX || kGrouped ? 56 : kConsumers == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters =
      (kLaunchRegisters * (kConsumers + 1) - kProducerRegisters) / kConsumers / 8 * 8;

  static constexpr int kSpareRegisters = kConsumerRegisters - kAccumulators;

  // Whether the epilogue's addresses and first loads come before the main loop, while the first weights are
  // still on their way. In a small product, all that follows the main loop adds to its time.
  static constexpr bool kPreparesStore = !kGrouped && kM <= 64 && kSpareRegisters >= 88;

  static constexpr int kFragmentBatch = kTiling.fragment_batch();

  // How many fragments of a residual are in flight.
  static constexpr int kResidualsAhead = kSpareRegisters >= 80 ? 16 : 4;

  // MMAs to a commit. Two batches of A operands are alive at a time, so fewer where registers are short.
  static constexpr int kBatch = kReordersX || kSpareRegisters >= 80 ? 4 : 2;

  // Whether a batch's codes are read during the batch before. That hides shared memory's latency, but waits
  // for each chunk sooner: a loss where the pipeline is short, a stage is one batch, or x is slow to reorder.
  static constexpr bool kReadsAhead =
      kBatch == 4 && kKWarpgroups == 1 && kChunkStages <= (kReordersX ? 1 : 2);
};

template <class Traits>
__device__ __forceinline__ bool gathers(const Parameters& p) {
  return Traits::kCanGather && p.forms & kGather;
}

template <class Traits>
__device__ __forceinline__ bool in_cluster(const Parameters& p) {
  return Traits::kKWarpgroups > 1 || (!Traits::kGrouped && p.split_k > 1);
}

template <class Traits>
__device__ __forceinline__ bool has_receive_buffer(const Parameters& p) {
  return !Traits::kGrouped && Traits::kChunkStages == 1 && p.received;
}

// i / ranks, for i below 2^12.
__device__ __forceinline__ uint32_t divide_by_ranks(const Parameters& p, uint32_t i) {
  return i * p.rank_reciprocal >> 15;
}

// What a block multiplies in one pass along K. Its first `own` warpgroups take all of K, and the next
// `shared` the part that goes with `rank`. The pass starts there and wraps around, so these finish first.
struct alignas(16) Tile {
  MTile m;
  uint32_t weight;
  uint32_t maps;  // Of its first strips.
  uint32_t own, shared, rank;
  uint32_t own_strip, shared_strip;  // The first of each kind.
  uint32_t tail_index;

  __device__ uint32_t first_chunk(const Parameters& p) const {
    return rank * p.chunks_each + min(rank, p.extra_chunks);
  }
  __device__ uint32_t shared_chunks(const Parameters& p) const {
    return p.chunks_each + (rank < p.extra_chunks);
  }
  __device__ uint32_t chunks(const Parameters& p) const { return own ? p.chunks : shared_chunks(p); }

  // The first column of y of the warpgroup that is `slot` along N.
  __device__ uint32_t column(const Parameters& p, uint32_t slot) const {
    return ((slot < own ? own_strip : shared_strip - own) + slot) * p.strip_columns;
  }
};

// A block's tiles. Every role visits them in the same order. A cluster lies along x, and clusters along y.
template <class Traits>
class Scheduler {
  // Tiles are ordered in bands of this many along M, so that those in flight share x and weights in L2.
  static constexpr uint32_t kBand = 4;
  static constexpr bool kHasTail = !Traits::kGrouped && Traits::kStrips > 1;

 public:
  __device__ Scheduler(const Parameters& p, uint2* group_table)
      : p_(p), groups_(p.problem, Traits::kGrouped, p.tile_rows, group_table) {}

  __device__ bool has(uint32_t index) const { return index < whole_tiles() + (kHasTail ? p_.tail_tiles : 0); }

  // A whole warp calls this, with one index.
  __device__ __forceinline__ Tile operator[](uint32_t index) const {
    Tile tile = {};
    const uint32_t m_tile =
        kHasTail && index >= whole_tiles() ? place_in_tail(index - whole_tiles(), tile) : place(index, tile);
    const uint32_t begin = m_tile * p_.tile_rows;
    tile.m = Traits::kGrouped ? groups_[m_tile] : MTile{0, int(begin), int(min(p_.tile_rows, p_.m - begin))};
    return tile;
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_tile(Visit visit) const {
#pragma unroll 1
    for (uint32_t index = blockIdx.y; has(index); index += gridDim.y) {
      visit((*this)[index]);
      if (Traits::kKWarpgroups > 1) return;  // With split-K, a block has one tile.
    }
  }

 private:
  __device__ uint32_t m_count() const { return Traits::kGrouped ? groups_.size() : p_.dense_m_tiles; }
  __device__ uint32_t whole_tiles() const { return m_count() * p_.n_tiles; }

  // These fill in all but `m`, and return the tile's index along M.
  __device__ __forceinline__ uint32_t place(uint32_t index, Tile& tile) const {
    uint32_t m_tile = 0, n_tile = index;
    if (m_count() > 1) {
      const uint32_t band = index < kBand * p_.n_tiles ? 0 : index / (kBand * p_.n_tiles) * kBand;
      const uint32_t height = min(kBand, m_count() - band), within = index - band * p_.n_tiles;
      n_tile = height == 3 ? within / 3 : within >> height / 2;
      m_tile = band + within - n_tile * height;
    }
    if (n_tile >= p_.first_tile[0]) {
      tile.maps = tile.weight = n_tile >= p_.first_tile[1] ? 2 : 1;
      n_tile -= p_.first_tile[tile.weight - 1];
    }
    tile.own_strip = tile.shared_strip = n_tile * Traits::kStrips;
    tile.own = in_cluster<Traits>(p_) ? 0 : Traits::kStrips, tile.shared = Traits::kStrips - tile.own;
    tile.rank = Traits::kGrouped ? 0 : blockIdx.x;
    return m_tile;
  }

  __device__ __forceinline__ uint32_t place_in_tail(uint32_t index, Tile& tile) const {
    uint32_t m_tile = 0, split = divide_by_ranks(p_, index);
    tile.tail_index = index, tile.rank = index - split * p_.ranks;
    if (m_count() > 1) m_tile = split % m_count(), split /= m_count();
    tile.own = p_.tail_own, tile.shared = p_.tail_shared;
    tile.maps = tile.own ? kOwnMaps : kSharedMaps;
    const uint32_t first = p_.n_tiles * Traits::kStrips + split * (p_.ranks * tile.own + tile.shared);
    tile.own_strip = first + tile.rank * tile.own, tile.shared_strip = first + p_.ranks * tile.own;
    return m_tile;
  }

  const Parameters& p_;
  const MTiles</*kAligned=*/true, /*kFused=*/true> groups_;
};

// Shared memory holds the kept tiles and the barriers, the stages of x, the slots for chunks of weights, and
// the receive buffer or the table of groups. `buffers` is the address of the second. A stage's barriers lie
// at these offsets from its first.
constexpr uint32_t kFull = 0, kEmpty = 8, kReordered = 16;

__device__ __forceinline__ uint32_t stage_barriers(uint32_t buffers, uint32_t stage) {
  return buffers - WgmmaTiling::kBarrierBytes + stage * WgmmaTiling::kStageBarrierBytes;
}

__device__ __forceinline__ uint32_t reduction_barrier(uint32_t buffers) {
  return stage_barriers(buffers, WgmmaTiling::kMaxStages);
}

// Each consumer warp keeps its tile here during the main loop, which has no registers for it.
__device__ __forceinline__ Tile& kept_tile(uint32_t buffers, uint32_t warp) {
  static_assert(16 * sizeof(Tile) + WgmmaTiling::kBarrierBytes <= WgmmaTiling::kAlignment);
  return shared_at<Tile>(buffers - WgmmaTiling::kAlignment + warp * sizeof(Tile));
}

// Where cp.async brings the scales, every lane that read them has to release their stage.
__device__ __forceinline__ uint32_t releasing_lanes(const Parameters& p) { return p.scales_by_tma ? 1 : 32; }

// Likewise where it brings x, for the warps that reorder that.
template <class Traits>
__device__ __forceinline__ uint32_t reordering_lanes(const Parameters& p) {
  return gathers<Traits>(p) ? 32 : 1;
}

// With a gate, lanes 0 to 15 have gate, and the others have the same n of up.
__device__ __forceinline__ bool is_up_lane() { return threadIdx.x & 16; }

// The first of a lane's two columns of y, from that of its strip.
__device__ __forceinline__ uint32_t lane_column(const Parameters& p, uint32_t warp) {
  const uint32_t g = threadIdx.x % 32 / 4;
  return p.forms & kGated ? warp % 4 * 8 + g % 4 * 2 : warp % 4 * 16 + g * 2;
}

// Where that column's weights lie in a chunk. It holds the own strips and then the shared ones, and of each
// kind all of gate before all of up.
__device__ __forceinline__ uint32_t lane_row(const Parameters& p, const Tile& tile, uint32_t slot,
                                             uint32_t warp) {
  if (!(p.forms & kGated)) return slot * kStripRows + lane_column(p, warp);
  const bool is_own = slot < tile.own;
  const uint32_t skipped = (is_own ? 0 : tile.own) + (!is_up_lane() ? 0 : is_own ? tile.own : tile.shared);
  return (slot + skipped) * (kStripRows / 2) + lane_column(p, warp);
}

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
