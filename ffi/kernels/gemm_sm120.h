// NVFP4 x NVFP4 on the block-scaled tensor cores of SM120 and SM121.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/problem.h"

namespace nvfp4::sm120 {

// The rows of x, or of w: a matrix blocked along k.
struct Operand {
  const uint8_t* codes;     // [rows, k / 2], E2M1, the even column in the low nibble
  const uint8_t* swizzled;  // E4M3 block scales, laid out and padded as swizzle_sm120.h says
  const float* row_scales;  // [rows]
};

// y = dequantize(x) * dequantize(w)^T + bias, with n % 8 == 0 and k % 32 == 0: TMA strides by 16 bytes.
struct GemmProblem {
  int m, n, k;
  Operand x, w;
  const void* bias;  // [n], or null
  DType bias_type;
  void* y;  // [m, n]
  DType y_type;
};

struct Schedule {
  int blocks;  // at most this many thread blocks share the tiles
  int band;    // tiles are visited in bands this wide (1, 2, 4 or 8), which keeps their inputs in L2
};

// Computes y in tiles of kTileM x 128, for results of kResultBytes each. Every instantiation takes minutes
// and gigabytes to compile, so each has a source file of its own, and bf16 and fp16 share one.
template <int kTileM, int kResultBytes>
struct Gemm {
  static cudaError_t launch(const GemmProblem& problem, Schedule schedule, cudaStream_t stream);
  static int shared_memory();  // bytes per block
  // Where this kernel looks for a block scale of a [rows, k] operand. Tests hold swizzled_offset against it.
  static int scale_offset(int rows, int k, int row, int block);
};

}  // namespace nvfp4::sm120
