// The product of many rows of 16-bit activations with an FP8 weight, on Hopper.
#pragma once

#include "kernels/w8a16_sm80/w8a16.h"

namespace nvfp4 {

struct W8A16Tiling {
  static constexpr int kTileN = 128, kLeastTileM = 16, kMostTileM = 256, kMostSplitK = 8;

  int tile_m;
  int split_k;  // The blocks of a cluster.

  static constexpr int blocks_per_sm(int tile_m) { return tile_m <= 64 ? 2 : 1; }

  bool fits(const W8A16Problem& p) const {
    const int most_tile_m = p.scale_columns == 1 ? kMostTileM : kMostTileM / 2;
    return tile_m >= kLeastTileM && tile_m <= most_tile_m && !(tile_m & (tile_m - 1)) && split_k >= 1 &&
           split_k <= kMostSplitK;
  }
};

// Whether the operands lie where TMA and whole-vector stores can reach them.
inline bool w8a16_wgmma_can_address(const W8A16Problem& p) {
  return p.product.n % 4 == 0 && is_aligned(p.product.x, 16) && is_aligned(p.values, 16) &&
         is_aligned(p.scales, 4) && is_aligned(p.product.group_sizes, 4) && is_aligned(p.residual, 8) &&
         is_aligned(p.product.epilogue.y, 8);
}

cudaError_t launch_w8a16_wgmma(const W8A16Problem& problem, W8A16Tiling tiling, int sm_count,
                               cudaStream_t stream);
cudaError_t load_w8a16_wgmma();

}  // namespace nvfp4
