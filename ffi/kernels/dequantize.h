#pragma once

#include <cuda_runtime_api.h>

#include "kernels/problem.h"

namespace nvfp4 {

// Every array is dense, row-major and 16-byte aligned, and k is even.
struct DequantizeProblem {
  int64_t n, k;
  const uint8_t* codes;         // [n, k / 2]
  const uint8_t* block_scales;  // [n, ceil(k / 16)]
  const float* row_scales;      // [n]
  void* a;                      // [n, k]
  DType a_type;
};

cudaError_t launch_dequantize(const DequantizeProblem& problem, cudaStream_t stream);

}  // namespace nvfp4
