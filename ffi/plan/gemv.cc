// Tilings of the gemv kernel.
#include "plan/plan.h"

namespace nvfp4 {

GemvTiling gemv_tiling(int64_t group_m) {
  int tile_m = 1;
  while (tile_m < group_m && tile_m < GemvTiling::kMaxTileM) tile_m *= 2;
  return {tile_m};
}

std::string obstacle(const ProblemShape& shape, const GemvTiling& tiling, const Device&) {
  if (shape.ragged) return "it takes no group sizes";
  return gemv_tiling(tiling.tile_m).tile_m == tiling.tile_m ? "" : "no kernel takes that tile_m";
}

}  // namespace nvfp4
