// The mma kernel's forms and parameters, and which tiles each cluster takes.
#pragma once

#include <algorithm>

#include "kernels/common/m_tiles.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/mma_sm80/mma.h"

namespace nvfp4::mma {

constexpr int kTileN = MmaTiling::kTileN, kPartialBytes = MmaTiling::kPartialBytes;

// What a cluster's tiles of M are.
enum class Work {
  kDense,     // One, by its index.
  kGrouped,   // A share of all groups' tiles.
  kRows,      // One row of a grouped product.
  kCombined,  // A token, whose terms go to the warps along K.
};

// What a kernel is compiled to take. All give the same bits.
enum class Variant {
  // These take one pass and up to 8 rows. Their products are so short that every instruction counts.
  kShortPlain,  // Dense, with no fused form.
  kShort,       // Dense.
  kRows,
  kCombined,

  kDense,
  kGrouped,
  kUnaligned,  // Anything, at any address.
};

// kFragments counts the MMA's B fragments, of 8 m each.
template <class XType, int kFragmentCount, Variant kVariantOf>
struct Config {
  using X = XType;
  static constexpr int kFragments = kFragmentCount;
  static constexpr Variant kVariant = kVariantOf;
  static constexpr bool kOnePass = kVariant < Variant::kDense;
  static constexpr bool kFused = kVariant != Variant::kShortPlain, kAligned = kVariant != Variant::kUnaligned;
  static constexpr bool kEveryForm =
      kFused && kVariant != Variant::kCombined;  // Otherwise a residual at most.
  static constexpr bool kGathers = kVariant == Variant::kGrouped || !kAligned;
};

// Splits tiles evenly over the clusters. The first `extra` get one more.
struct Partition {
  uint32_t each, extra;
  Partition() = default;
  constexpr Partition(uint32_t tiles, uint32_t clusters) : each(tiles / clusters), extra(tiles % clusters) {}
  constexpr uint32_t begin(uint32_t cluster) const {
    return cluster * each + (cluster < extra ? cluster : extra);
  }
  constexpr uint32_t size(uint32_t cluster) const { return each + (cluster < extra); }
};

// A result, and the clusters that compute it. No cluster works on two.
struct Result {
  Partition partition;  // Of one tile of M.
  uint32_t first_cluster, last_row_block;
  Weight weight;
  uint32_t n_tiles, clusters;
};

// Each 64 bytes of these cost the first warp that reads them a cache miss, so they are in the order of use.
// Weights are addressed by their blocks of 16 k, counted from the start of a matrix.
struct Parameters {
  uint32_t splits_k, block_k;  // 1 if two blocks split K, and how much of it a block's warps take at once.
  uint32_t tile_m, pass_tiles, m, k;
  const void* x;
  uint32_t row_blocks, pair_blocks;  // From a weight row to the next, and from a lane's to the next lane's.
  uint32_t second_row_blocks;        // From a lane's first row to its second, which is 0 if that is up's.
  uint32_t later_results[kMaxWeights - 1];  // Their first clusters.
  uint32_t gated;
  Forms forms;
  Work work;
  OptionalOperand gain;
  Result results[kMaxWeights];  // If gated, the second has up's weight.
  OptionalOperand residual;
  float per_k, norm_epsilon;
  Activation activation;
  uint32_t term_warps_log2;  // Of the warps that share a term's K.
  uint32_t warps, k_warps, n_warps_log2;
  uint32_t tile_stride, k_stride;                   // From a warp's chunk to its next: in blocks, and in k.
  uint32_t m_pairs_log2, m_pair_bytes, tile_bytes;  // Of the warps' partials.
  uint32_t warp_partials, block_partials, columns, barrier, gains, squares, group_table;  // In shared memory.
  MatmulProblem problem;

  Parameters(const MatmulProblem& p, const MmaTiling& t) : results{}, problem(p) {
    const Fusion& f = p.fusion;
    const int chunk_warps = t.k_warps / std::max(t.terms, 1);
    splits_k = t.split_k > 1, block_k = chunk_warps * kChunkK;
    tile_m = t.tile_m, pass_tiles = t.pass_tiles;
    m = p.m, k = p.k, x = p.x;
    forms = f.forms, gated = (forms & kGated) != 0;
    work = !p.groups          ? Work::kDense
           : !t.terms         ? Work::kGrouped
           : forms & kCombine ? Work::kCombined
                              : Work::kRows;
    row_blocks = k / 16, pair_blocks = 2 * row_blocks >> gated, second_row_blocks = pair_blocks - row_blocks;
    gain = f.norm_gain, residual = work == Work::kCombined ? f.combine.residual : f.residual;
    per_k = 1.0 / k, norm_epsilon = f.norm_epsilon, activation = f.activation;
    term_warps_log2 = __builtin_ctz(chunk_warps);
    warps = t.warps, k_warps = t.k_warps, n_warps_log2 = __builtin_ctz(t.warps / t.k_warps);
    tile_stride = t.warps / t.k_warps * kTileN / 2 * pair_blocks, k_stride = t.split_k * block_k;
    m_pairs_log2 = __builtin_ctz(t.tile_m / 2);
    m_pair_bytes = t.k_warps * kPartialBytes, tile_bytes = m_pair_bytes << m_pairs_log2;
    warp_partials = t.x_bytes(p.x_type);
    block_partials = warp_partials + t.warp_partial_bytes();
    columns = block_partials + t.block_partial_bytes();
    barrier = columns + t.column_bytes();
    gains = barrier + t.kBarrierBytes;
    squares = gains + t.gain_bytes(forms);
    group_table = squares + t.square_bytes(forms);

    ResultTiles tiles = {};
    for (int i = 0; i < f.results(); ++i) tiles[i] = ceil_div(f.weights[i].n, kTileN >> gated);
    const ResultTiles clusters = share_clusters(tiles, t.clusters);
    for (uint32_t i = 0, first = 0; i < kMaxWeights; first += clusters[i++]) {
      Result& r = results[i];
      r.weight = f.weights[i];
      r.n_tiles = tiles[i], r.first_cluster = first, r.clusters = clusters[i];
      r.last_row_block = (r.weight.n - 1) * row_blocks;
      if (r.clusters) r.partition = {r.n_tiles, r.clusters};
      if (i) later_results[i - 1] = first;
    }
    Epilogue& epilogue = results[0].weight.epilogue;
    if (work == Work::kCombined) epilogue.y = f.combine.y, epilogue.y_type = f.combine.y_type;
  }

  bool has_one_pass() const {
    return std::all_of(results, results + kMaxWeights,
                       [&](const Result& r) { return r.partition.size(0) <= pass_tiles; });
  }

  template <class C>
  __device__ bool is(Work kind) const {
    if (!C::kAligned) return kind == work && (C::kFragments == 1 || kind <= Work::kGrouped);
    return kind == (C::kVariant == Variant::kCombined  ? Work::kCombined
                    : C::kVariant == Variant::kRows    ? Work::kRows
                    : C::kVariant == Variant::kGrouped ? Work::kGrouped
                                                       : Work::kDense);
  }

  template <class C>
  __device__ bool owns_row() const {
    return is<C>(Work::kRows) || is<C>(Work::kCombined);
  }

  template <class C>
  __device__ bool has(Form form) const {
    return C::kEveryForm && forms & form;
  }

  template <class C>
  __device__ uint32_t result_index() const {
    return C::kEveryForm ? (blockIdx.y >= later_results[0]) + (blockIdx.y >= later_results[1]) : 0;
  }

  template <class C>
  __device__ const Result& result() const {
    return results[result_index<C>()];
  }

  // The weight of a lane's first or second row.
  template <class C>
  __device__ const Weight& weight(uint32_t row) const {
    return results[result_index<C>() + (C::kEveryForm ? row & gated : 0)].weight;
  }

  // The result's column for a weight row.
  template <class C>
  __device__ uint32_t column_of(uint32_t weight_row) const {
    return C::kEveryForm ? weight_row >> gated : weight_row;
  }
};

// Consecutive tiles along N, for one tile of M, whose partials are reduced together.
struct Pass {
  MTile m;                   // If the block owns a row, the row of x that this warp reads, or none.
  uint32_t n_begin, n_size;  // In weight rows: if gated, gate's and up's in turn.
};

// Cuts a cluster's tiles into passes.
template <class C>
class Scheduler {
  static constexpr int kLaneGroups = 4;

 public:
  __device__ Scheduler(const Parameters& p, uint2* group_table)
      : p_(p), m_tiles_(p.problem, p_.is<C>(Work::kGrouped), p.tile_m, group_table) {
    const Result& result = p.result<C>();
    const uint32_t cluster = blockIdx.y - (C::kEveryForm ? result.first_cluster : 0);
    if (p_.is<C>(Work::kGrouped)) {
      share_groups(result, cluster);
    } else {
      const uint32_t m = (blockIdx.x >> p.splits_k) * p.tile_m;
      own_tile_ = p.owns_row<C>() ? find_row() : MTile{0, int(m), int(min(p.tile_m, p.m - m))};
      n_tile_ = result.partition.begin(cluster), left_ = result.partition.size(cluster);
    }
  }

  __device__ bool done() const { return !left_; }

  __device__ Pass next() {
    const uint32_t n_tiles = p_.result<C>().n_tiles;
    const uint32_t tiles =
        C::kOnePass ? left_
                    : min(p_.is<C>(Work::kGrouped) ? min(left_, n_tiles - n_tile_) : left_, p_.pass_tiles);
    const Pass pass = {p_.is<C>(Work::kGrouped) ? m_tiles_[m_tile_] : own_tile_, n_tile_ * kTileN,
                       tiles * kTileN};
    left_ -= tiles, n_tile_ += tiles;
    if (p_.is<C>(Work::kGrouped) && n_tile_ == n_tiles) n_tile_ = 0, ++m_tile_;
    return pass;
  }

 private:
  // The block's row or the warp's term, and its group. The loads are all issued before any is waited for.
  __device__ __forceinline__ MTile find_row() const {
    const Fusion& fusion = p_.problem.fusion;
    const uint32_t groups = p_.problem.groups, term = threadIdx.y >> p_.term_warps_log2;
    const bool combined = p_.is<C>(Work::kCombined), gathers = p_.has<C>(kGather);
    if (combined && term >= fusion.combine.terms) return {};
    int sizes[kLaneGroups], index = blockIdx.x;
    load_sizes(0, sizes);
    if (combined) {
      index =
          load_global<int32_t, C::kAligned>(fusion.combine.positions + index * fusion.combine.terms + term);
    } else if (gathers) {
      index = load_global<int32_t, C::kAligned>(fusion.gather + index);
    }
    const uint32_t row = combined ? min(max(index, 0), int(p_.m) - 1) : blockIdx.x;
    const uint32_t group = p_.problem.group_sizes ? group_of(row, sizes) : row / (p_.m / groups);
    if (group >= groups) return {};
    return {int(group), gathers ? min(max(index, 0), fusion.x_rows - 1) : int(row), 1};
  }

  __device__ __forceinline__ void load_sizes(uint32_t first, int (&sizes)[kLaneGroups]) const {
    const uint32_t own = first + threadIdx.x * kLaneGroups,
                   count = p_.problem.group_sizes ? p_.problem.groups : 0;
#pragma unroll
    for (int i = 0; i < kLaneGroups; ++i)
      sizes[i] = own + i < count ? load_global<int32_t, C::kAligned>(p_.problem.group_sizes + own + i) : 0;
  }

  // Counts the groups that end at or before a row, given the first sizes. A size counts as M at most, and
  // the planner bounds M so that their sum fits.
  __device__ __forceinline__ uint32_t group_of(uint32_t row, int (&sizes)[kLaneGroups]) const {
    uint32_t ended = 0, earlier = 0, first = 0;
#pragma unroll 1
    while (true) {
      uint32_t ends[kLaneGroups], own = 0;
#pragma unroll
      for (int i = 0; i < kLaneGroups; ++i) ends[i] = own += min(max(sizes[i], 0), int(p_.m));
      uint32_t through = own;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const uint32_t below = __shfl_up_sync(kAllLanes, through, distance);
        if (threadIdx.x >= distance) through += below;
      }
#pragma unroll
      for (uint32_t end : ends) ended += earlier + through - own + end <= row;
      if ((first += 32 * kLaneGroups) >= p_.problem.groups) return __reduce_add_sync(kAllLanes, ended);
      load_sizes(first, sizes);
      earlier += __shfl_sync(kAllLanes, through, 31);
    }
  }

  // A cluster that crosses into another tile of M starts a new pass, which is slow beside little work. So
  // where that leaves at most an eighth of the clusters idle, each tile of M gets clusters of its own.
  __device__ void share_groups(const Result& result, uint32_t cluster) {
    const uint32_t count = m_tiles_.size(), each = result.clusters / max(count, 1u);
    if (8 * each * count >= 7 * result.clusters) {
      const Partition partition(result.n_tiles, each);
      m_tile_ = cluster / each;
      n_tile_ = partition.begin(cluster % each);
      left_ = m_tile_ < count ? partition.size(cluster % each) : 0;
    } else {
      const Partition partition(count * result.n_tiles, result.clusters);
      const uint32_t begin = partition.begin(cluster);
      m_tile_ = begin / result.n_tiles, n_tile_ = begin % result.n_tiles;
      left_ = partition.size(cluster);
    }
  }

  const Parameters& p_;
  const MTiles<C::kAligned, C::kEveryForm> m_tiles_;
  MTile own_tile_;  // Unless the work is grouped.
  uint32_t left_, m_tile_, n_tile_;
};

}  // namespace nvfp4::mma
