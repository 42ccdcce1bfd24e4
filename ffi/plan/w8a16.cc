#include "plan/w8a16.h"

#include <algorithm>
#include <limits>

namespace nvfp4 {
namespace {

// Microseconds for `blocks` blocks that each take `chunks` chunks of K, fitted on an H200.
double estimate(const W8A16Tiling& tiling, int64_t blocks, int64_t chunks, int sm_count) {
  const int resident = blocks > sm_count ? W8A16Tiling::blocks_per_sm(tiling.tile_m) : 1;
  const int slots =
      resident * (tiling.split_k > 2 ? sm_count * 9 / 10 : sm_count);  // Clusters leave SMs over.
  const double fill_and_store = 3.3 + tiling.tile_m / 70. + (tiling.split_k > 1 ? 2 : 0);
  const double chunk = (0.53 + tiling.tile_m / 340.) * (resident > 1 ? 1.6 : 1);
  return ceil_div(blocks, std::max(slots, 1)) * (fill_and_store + chunks * chunk);
}

}  // namespace

W8A16Tiling w8a16_tiling(const W8A16Problem& problem, const Device& device) {
  const MatmulProblem& p = problem.product;
  const int64_t chunks = ceil_div(p.k, kW8A16ChunkK), used = std::clamp<int64_t>(p.groups, 1, p.m);
  // Groups are seldom even, and one that overflows its tile reads its weight again.
  const int64_t rows = ceil_div(p.m + (p.groups > 1 ? p.m / 3 : 0), used);
  W8A16Tiling best = {W8A16Tiling::kLeastTileM, 1};
  double least = std::numeric_limits<double>::infinity();
  for (int tile_m = W8A16Tiling::kLeastTileM; tile_m <= W8A16Tiling::kMostTileM; tile_m *= 2) {
    for (int split_k = 1; split_k <= W8A16Tiling::kMostSplitK; split_k *= 2) {
      const W8A16Tiling tiling = {tile_m, split_k};
      if (!tiling.fits(problem)) continue;
      const int64_t blocks = used * ceil_div(rows, tile_m) * ceil_div(p.n, W8A16Tiling::kTileN) * split_k;
      const double time = estimate(tiling, blocks, ceil_div(chunks, split_k), device.sm_count);
      if (time < least) least = time, best = tiling;
    }
  }
  return best;
}

}  // namespace nvfp4
