// The mma kernel's forms and parameters, and which tiles each cluster takes.
#pragma once

#include <algorithm>

#include "kernels/common/m_tiles.cuh"
#include "kernels/mma_sm80/mma.h"

namespace nvfp4::mma {

constexpr int kTileN = MmaTiling::kTileN, kPartialBytes = MmaTiling::kPartialBytes;

// What a kernel is compiled to take. All give the same bits.
enum class Variant {
  // These take one pass and up to 8 rows. Their products are so short that every instruction counts.
  kShortPlain,  // Dense, with no fused form.
  kShort,       // Dense.

  kPlain,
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
  static constexpr bool kOnePass = kVariant < Variant::kPlain, kAligned = kVariant != Variant::kUnaligned;
  static constexpr bool kFused = kVariant != Variant::kShortPlain && kVariant != Variant::kPlain;
  static constexpr bool kGathers = kVariant == Variant::kGrouped || !kAligned;
};

inline bool has_aligned_operands(const MatmulProblem& p) {
  const Fusion& f = p.fusion;
  bool aligned = is_aligned(p.x, 16) && !p.x_is_split && is_aligned(p.group_sizes, 4) &&
                 is_aligned(f.gather, 4) && is_aligned(f.norm_gain.data, 16) &&
                 f.residual.has_aligned_elements() && f.combine.has_aligned_elements();
  for (const Weight& w : f.weights)
    aligned &= is_aligned(w.codes, 16) && is_aligned(w.block_scales, 2) && w.epilogue.has_aligned_elements();
  return aligned;
}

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
  OptionalOperand gain;
  Result results[kMaxWeights];  // If gated, the second has up's weight.
  OptionalOperand residual;
  float per_k, norm_epsilon;
  Activation activation;
  uint32_t warps, k_warps, n_warps_log2;
  uint32_t tile_stride, k_stride;                   // From a warp's chunk to its next: in blocks, and in k.
  uint32_t m_pairs_log2, m_pair_bytes, tile_bytes;  // Of the warps' partials.
  uint32_t warp_partials, block_partials, columns, barrier, gains, squares, group_table;  // In shared memory.
  MatmulProblem problem;

  Parameters(const MatmulProblem& p, const MmaTiling& t) : results{}, problem(p) {
    const Fusion& f = p.fusion;
    splits_k = t.split_k > 1, block_k = t.k_warps * kChunkK;
    tile_m = t.tile_m, pass_tiles = t.pass_tiles;
    m = p.m, k = p.k, x = p.x;
    forms = f.forms, gated = (forms & kGated) != 0;
    row_blocks = k / 16, pair_blocks = 2 * row_blocks >> gated, second_row_blocks = pair_blocks - row_blocks;
    gain = f.norm_gain, residual = f.residual;
    per_k = 1.0 / k, norm_epsilon = f.norm_epsilon, activation = f.activation;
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
  }

  bool has_one_pass() const {
    return std::all_of(results, results + kMaxWeights,
                       [&](const Result& r) { return r.partition.size(0) <= pass_tiles; });
  }

  template <class C>
  __device__ bool is_grouped() const {
    return C::kAligned ? C::kVariant == Variant::kGrouped : problem.groups > 0;
  }

  template <class C>
  __device__ bool has(Form form) const {
    return C::kFused && forms & form;
  }

  template <class C>
  __device__ uint32_t result_index() const {
    return C::kFused ? (blockIdx.y >= later_results[0]) + (blockIdx.y >= later_results[1]) : 0;
  }

  template <class C>
  __device__ const Result& result() const {
    return results[result_index<C>()];
  }

  // The weight of a lane's first or second row.
  template <class C>
  __device__ const Weight& weight(uint32_t row) const {
    return results[result_index<C>() + (C::kFused ? row & gated : 0)].weight;
  }

  // The result's column for a weight row.
  template <class C>
  __device__ uint32_t column_of(uint32_t weight_row) const {
    return C::kFused ? weight_row >> gated : weight_row;
  }
};

// Consecutive tiles along N, for one tile of M, whose partials are reduced together.
struct Pass {
  MTile m;
  uint32_t n_begin, n_size;  // In weight rows: if gated, gate's and up's in turn.
};

// Cuts a cluster's tiles into passes.
template <class C>
class Scheduler {
 public:
  __device__ Scheduler(const Parameters& p, uint2* group_table)
      : p_(p), m_tiles_(p.problem, p_.is_grouped<C>(), p.tile_m, group_table) {
    const Result& result = p.result<C>();
    const uint32_t cluster = blockIdx.y - (C::kFused ? result.first_cluster : 0);
    if (p_.is_grouped<C>()) {
      share_groups(result, cluster);
    } else {
      const uint32_t m = (blockIdx.x >> p.splits_k) * p.tile_m;
      own_tile_ = {0, int(m), int(min(p.tile_m, p.m - m))};
      n_tile_ = result.partition.begin(cluster), left_ = result.partition.size(cluster);
    }
  }

  __device__ bool done() const { return !left_; }

  __device__ Pass next() {
    const uint32_t n_tiles = p_.result<C>().n_tiles;
    const uint32_t tiles =
        C::kOnePass ? left_ : min(p_.is_grouped<C>() ? min(left_, n_tiles - n_tile_) : left_, p_.pass_tiles);
    const Pass pass = {p_.is_grouped<C>() ? m_tiles_[m_tile_] : own_tile_, n_tile_ * kTileN, tiles * kTileN};
    left_ -= tiles, n_tile_ += tiles;
    if (p_.is_grouped<C>() && n_tile_ == n_tiles) n_tile_ = 0, ++m_tile_;
    return pass;
  }

 private:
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
  const MTiles<C::kAligned, C::kFused> m_tiles_;
  MTile own_tile_;  // Unless the work is grouped.
  uint32_t left_, m_tile_, n_tile_;
};

}  // namespace nvfp4::mma
