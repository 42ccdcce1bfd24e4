// The mma kernel, and how it tiles a problem. The planner reads this file too, so the two cannot disagree.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/problem.h"
#include "kernels/common/tensor_core.h"

namespace nvfp4 {

struct MmaTiling {
  int tile_m;      // Rows of x that share one reading of the weight: 2, 4, 8, 16 or 32.
  int warps;       // In a block.
  int k_warps;     // How many of them split K; a power of two. The rest split the pass's tiles along N.
  int pass_tiles;  // Tiles along N between two reductions.
  int split_k;     // Blocks in a cluster, which split K further: 1, or 2 on SM90 with one pass and no groups.
  int clusters;    // That share out N. A dense product has this many for each tile of M.

  template <class Visit>
  void for_each_field(Visit visit) {
    visit("tile_m", tile_m), visit("warps", warps), visit("k_warps", k_warps);
    visit("pass_tiles", pass_tiles), visit("split_k", split_k), visit("clusters", clusters);
  }

  static constexpr int kStepK = 32;  // K is a multiple of this: what a lane loads at once.
  static constexpr int kTileN = 16;
  static constexpr int kPartialBytes = kTileN * 2 * sizeof(float);  // A tile's accumulators for two m.
  static constexpr int kBarrierBytes = 16;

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
  constexpr int shared_bytes(DType x_type, int groups) const {
    return x_bytes(x_type) + warp_partial_bytes() + block_partial_bytes() + column_bytes() + kBarrierBytes +
           group_table_bytes(groups);
  }

  constexpr int pass_partials() const { return pass_tiles * tile_m / 2; }
};

cudaError_t load_mma();

// The tiling must be one that the planner accepts for the problem. Operands may lie at any address.
cudaError_t launch_mma(const MatmulProblem& problem, const MmaTiling& tiling, cudaStream_t stream);

// The same in clusters of a given size, which it does not use, to stand in for a kernel that has them. The
// tiling must not split K over blocks, and a product with groups takes only clusters of one.
cudaError_t launch_mma_in_clusters(const MatmulProblem& problem, const MmaTiling& tiling, int cluster_blocks,
                                   cudaStream_t stream);

}  // namespace nvfp4
