// Chooses the SM120 GEMM's tile and tile order. The rules are reasoned: no SM120 card has timed them.
#pragma once

#include <cstdint>

namespace nvfp4::sm120 {

constexpr int kTileN = 128;

constexpr int64_t tiles(int64_t size, int64_t tile) { return (size + tile - 1) / tile; }

// The 256-row tile loads a quarter fewer bytes per product, so it wins unless it leaves SMs idle for longer.
// It exists only for 16-bit results.
constexpr int choose_tile_m(int m, int n, int result_bytes, int sm_count) {
  auto busiest_sm_rows = [&](int tile_m) {
    return tiles(tiles(m, tile_m) * tiles(n, kTileN), sm_count) * tile_m;
  };
  return result_bytes == 2 && busiest_sm_rows(256) <= busiest_sm_rows(128) ? 256 : 128;
}

// Wider bands reuse more of L2, but CUTLASS rounds the tile counts up to whole bands and computes the empty
// tiles too. This takes the widest that adds at most one in 32.
constexpr int choose_band(int m, int n, int tile_m) {
  const int64_t down = tiles(m, tile_m), across = tiles(n, kTileN);
  int band = 8;
  while (32 * tiles(down, band) * tiles(across, band) * band * band > 33 * down * across) band /= 2;
  return band;
}

}  // namespace nvfp4::sm120
