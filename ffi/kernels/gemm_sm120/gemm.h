// NVFP4 x NVFP4 on the block-scaled tensor cores of SM120 and SM121.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/common/epilogue.h"

namespace nvfp4::sm120 {

// The rows of x, or of w: a matrix blocked along k.
struct PackedMatrix {
  const uint8_t* codes;     // [rows, k / 2], E2M1, the even k in the low nibble
  const uint8_t* swizzled;  // E4M3 block scales, laid out and padded as swizzle.h says
};

// y = epilogue(x_scales * (x * w^T)), with n % 8 == 0 and k % 32 == 0: TMA strides by 16 bytes.
struct GemmProblem {
  int m, n, k;
  PackedMatrix x, w;
  const float* x_scales;  // [m]
  Epilogue epilogue;
};

struct GemmTiling {
  int tile_m;  // 128, or 256 for a 16-bit result.
  int band;    // Tiles are visited in bands this wide (1, 2, 4 or 8), which keeps their inputs in L2.
  int blocks;  // At most this many thread blocks share the tiles.

  template <class Visit>
  void for_each_field(Visit visit) {
    visit("tile_m", tile_m), visit("band", band), visit("blocks", blocks);
  }

  static constexpr int kTileN = 128;
};

// Whether Gemm can address these operands. TMA takes only 16-byte aligned arrays.
inline bool gemm_can_address(const GemmProblem& p) {
  return is_aligned(p.x.codes, 16) && is_aligned(p.x.swizzled, 16) && is_aligned(p.w.codes, 16) &&
         is_aligned(p.w.swizzled, 16) && is_aligned(p.epilogue.y, 16) && is_aligned(p.x_scales, 4) &&
         p.epilogue.has_aligned_elements();
}

// The same product on CUDA cores, for operands at any address.
cudaError_t load_unaligned_gemm();
cudaError_t launch_unaligned_gemm(const GemmProblem& problem, cudaStream_t stream);

// Computes y in tiles of kTileM x 128, for results of kResultBytes each. Every instantiation takes minutes
// and gigabytes to compile, so each has a source file of its own, and bf16 and fp16 share one.
template <int kTileM, int kResultBytes>
struct Gemm {
  static cudaError_t load();
  static cudaError_t launch(const GemmProblem& problem, const GemmTiling& tiling, cudaStream_t stream);
  static int shared_memory();  // bytes per block
  // Where this kernel looks for a block scale of a [rows, k] operand. Tests hold swizzled_offset against it.
  static int scale_offset(int rows, int k, int row, int block);
};

}  // namespace nvfp4::sm120
