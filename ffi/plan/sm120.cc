// Tilings of the SM120 GEMM. The rules are reasoned: no SM120 card has timed them.
#include "plan/plan.h"

namespace nvfp4 {

sm120::GemmTiling sm120_tiling(int64_t m, int64_t n, int result_bytes, int sm_count) {
  // The 256-row tile loads a quarter fewer bytes per product, so it wins unless it leaves SMs idle for
  // longer. It exists only for 16-bit results.
  const int64_t n_tiles = ceil_div(n, sm120::GemmTiling::kTileN);
  auto busiest_sm_rows = [&](int tile_m) {
    return ceil_div(ceil_div(m, tile_m) * n_tiles, sm_count) * tile_m;
  };
  const int tile_m = result_bytes == 2 && busiest_sm_rows(256) <= busiest_sm_rows(128) ? 256 : 128;

  // Wider bands reuse more of L2, but CUTLASS rounds the tile counts up to whole bands and computes the empty
  // tiles too. This takes the widest that adds at most one in 32.
  const int64_t m_tiles = ceil_div(m, tile_m);
  int band = 8;
  while (32 * ceil_div(m_tiles, band) * ceil_div(n_tiles, band) * band * band > 33 * m_tiles * n_tiles)
    band /= 2;
  return {tile_m, band, sm_count};
}

}  // namespace nvfp4
