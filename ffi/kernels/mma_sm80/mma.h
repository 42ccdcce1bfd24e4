// The mma kernel, and how it tiles a problem. The planner reads this file too, so the two cannot disagree.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>

#include "kernels/common/problem.h"
#include "kernels/common/tensor_core.h"

namespace nvfp4 {

struct MmaTiling {
  int tile_m;      // Rows of x that share one reading of the weight: 2, 4, 8, 16 or 32, or 1 for row.cuh.
  int warps;       // In a block.
  int k_warps;     // How many of them split K; a power of two. The rest split the pass's tiles along N.
  int pass_tiles;  // Tiles along N between two reductions.
  int split_k;     // Blocks in a cluster, which split K further: 1, or 2 on SM90 with one pass and no groups.
  int clusters;    // That share out N. A dense product has this many for each tile of M.
  int terms;       // 0, unless tile_m is 1. Then k_warps split into this many terms of a weighted sum, or 1.

  template <class Visit>
  void for_each_field(Visit visit) {
    visit("tile_m", tile_m), visit("warps", warps), visit("k_warps", k_warps);
    visit("pass_tiles", pass_tiles), visit("split_k", split_k), visit("clusters", clusters);
    visit("terms", terms);
  }

  static constexpr int kStepK = 32;  // K is a multiple of this: what a lane loads at once.
  static constexpr int kTileN = 16;
  static constexpr int kPartialBytes = kTileN * 2 * sizeof(float);  // A tile's accumulators for two m.
  static constexpr int kBarrierBytes = 16;
  static constexpr int kGainBytes = kChunkK * sizeof(float);  // For each warp.

  // A warp's chunk of x takes 32 registers for each term of 8 rows. Past one, an SM has room for 8 warps.
  static constexpr int max_tile_m(DType x_type) { return 32 / terms_of(x_type); }
  static constexpr int resident_warps(int tile_m, DType x_type) {
    return tile_m <= 8 && x_type != DType::kF32 ? 16 : 8;
  }

  // The parts of shared memory, in their order.
  constexpr int x_bytes(DType x_type) const { return warps * tile_m * kChunkK * size_of(x_type); }
  constexpr int warp_partial_bytes() const { return k_warps * pass_partials() * kPartialBytes; }
  constexpr int block_partial_bytes() const {
    return split_k > 1 ? (pass_partials() + 1) * kPartialBytes : 0;
  }
  constexpr int column_bytes() const { return pass_tiles * kTileN * sizeof(ColumnOperands); }
  constexpr int gain_bytes(Forms forms) const { return forms & kNorm ? warps * kGainBytes : 0; }
  constexpr int square_bytes(Forms forms) const {
    return forms & kNorm ? (k_warps + 2) * tile_m * sizeof(float) : 0;
  }
  constexpr int shared_bytes(DType x_type, int groups, Forms forms) const {
    if (terms) return row_shared_bytes();
    return x_bytes(x_type) + warp_partial_bytes() + block_partial_bytes() + column_bytes() + kBarrierBytes +
           gain_bytes(forms) + square_bytes(forms) + group_table_bytes(groups);
  }

  // For single rows it holds each warp's chunk of x and of the gain, and then lines of one sum for each warp
  // along K: first the squares of x, then each weight row's products. A line is padded, so that reading it
  // has no bank conflict.
  static constexpr int kRowXBytes = 2 * kChunkK + kGainBytes, kSquares = 16 * kRowXBytes, kLineBytes = 80;
  constexpr int row_shared_bytes() const { return kSquares + (1 + pass_tiles * kTileN) * kLineBytes; }

  // A single row's kernel needs a thread for each weight row. Otherwise a warp should get enough tiles to pay
  // for its chunk of x.
  constexpr int max_pass_tiles() const { return std::max(2 * warps, terms ? 0 : 8 * warps / k_warps); }
  constexpr int pass_partials() const { return pass_tiles * tile_m / 2; }
};

// A count for each result of a call, and zeros after them.
using ResultTiles = std::array<uint32_t, kMaxWeights>;

// Shares the clusters out among the results, so that the most tiles that any cluster gets is least. There
// must be a cluster for each result.
inline ResultTiles share_clusters(const ResultTiles& tiles, uint32_t clusters) {
  if (!tiles[1]) return {clusters};
  const uint64_t all_tiles = uint64_t{tiles[0]} + tiles[1] + tiles[2], spare = clusters - (tiles[2] ? 3 : 2);
  ResultTiles shares = {};
  for (int i = 0; i < kMaxWeights && tiles[i]; ++i)
    clusters -= shares[i] = std::max<uint32_t>(1, tiles[i] * spare / all_tiles);
  for (; clusters; --clusters) {
    int busiest = 0;
    for (int i = 1; i < kMaxWeights; ++i) {
      if (uint64_t{tiles[i]} * shares[busiest] > uint64_t{tiles[busiest]} * shares[i]) busiest = i;
    }
    ++shares[busiest];
  }
  return shares;
}

cudaError_t load_mma();
cudaError_t load_mma_row();

// The tiling must be one that the planner accepts for the problem. Operands may lie at any address.

// For a tiling without terms. It leaves a weighted sum to launch_combine.
cudaError_t launch_mma(const MatmulProblem& problem, const MmaTiling& tiling, cudaStream_t stream);

// For a tiling with terms. It does the weighted sum, which takes no bias.
cudaError_t launch_mma_row(const MatmulProblem& problem, const MmaTiling& tiling, cudaStream_t stream);

// launch_mma in clusters of a given size, which it does not use, to stand in for a kernel that has them. The
// tiling must not split K over blocks, and a product with groups takes only clusters of one.
cudaError_t launch_mma_in_clusters(const MatmulProblem& problem, const MmaTiling& tiling, int cluster_blocks,
                                   cudaStream_t stream);

}  // namespace nvfp4
