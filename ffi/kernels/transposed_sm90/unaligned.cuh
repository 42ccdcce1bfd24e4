// The transposed product on CUDA cores, for operands at addresses that TMA does not take. Only a slice at an
// odd offset of a flat buffer comes here.
#pragma once

#include "kernels/common/unpack.cuh"
#include "kernels/transposed_sm90/schedule.cuh"

namespace nvfp4::transposed {
namespace {

// A thread computes two adjacent k for a few rows. The grid may have any shape.
__global__ void nvfp4_transposed_unaligned(const __grid_constant__ TransposedProblem p) {
  constexpr int kRows = 16;
  using Codes = Unpack<__nv_bfloat16>;
  extern __shared__ uint2 group_table[];
  const auto m_tiles = m_tiles_of<false>(p, kRows, group_table);
  const uint32_t m_count = p.groups ? m_tiles.size() : ceil_div(p.m, kRows);
  const uint32_t k_tiles = ceil_div(p.k / 2, blockDim.x);
  const Epilogue result = {nullptr, {}, p.dx, p.dx_type};

  for (uint32_t index = blockIdx.y * gridDim.x + blockIdx.x; index < m_count * k_tiles;
       index += gridDim.x * gridDim.y) {
    const MTile rows = m_tiles[index / k_tiles];
    const int64_t byte = index % k_tiles * blockDim.x + threadIdx.x;
    if (2 * byte >= p.k) continue;
    float2 sums[kRows] = {};
    for (int64_t n = 0, row = rows.group * p.n; n < p.n; ++n, ++row) {
      const int64_t at = row * (p.k / 2) + byte;
      uint32_t codes[4];
      Codes::strided(p.codes[at] * 0x1001, codes);  // The high code becomes the fifth.
      const uint32_t exact = times_scale(codes[0], Codes::scales(p.block_scales[at / 8]), 0);
      const float2 pair = __bfloat1622float2(bit_cast<__nv_bfloat162>(exact));
      const float scale = load_global<float, false>(p.row_scales + row);
      const float even = pair.x * Codes::kUnit * scale, odd = pair.y * Codes::kUnit * scale;
#pragma unroll
      for (int m = 0; m < kRows; ++m) {
        if (m >= rows.size) break;
        const auto* from = static_cast<const uint16_t*>(p.dy) + ((rows.begin + m) * p.n + n);
        const float dy = __uint_as_float(uint32_t{load_global<uint16_t, false>(from)} << 16);
        sums[m].x += dy * even, sums[m].y += dy * odd;
      }
    }
#pragma unroll
    for (int m = 0; m < kRows; ++m) {
      store_results<false>(result, (rows.begin + m) * p.k + 2 * byte, 1, m < rows.size ? 2 : 0, sums[m].x,
                           sums[m].y);
    }
  }
}

}  // namespace
}  // namespace nvfp4::transposed
