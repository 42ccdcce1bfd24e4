#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/portable.h"

namespace nvfp4 {

// Every array is dense and row-major, and may start at any byte. k is even.
struct DequantizeProblem {
  int64_t batch, n, k;
  const uint8_t* codes;         // [batch, n, k / 2]
  const uint8_t* block_scales;  // [batch, n, ceil(k / 16)]
  const float* row_scales;      // [batch, n]
  void* a;                      // [batch, n, k], or [batch, k, n] if `transposed`
  DType a_type;
  bool transposed;
};

cudaError_t load_dequantize();
cudaError_t launch_dequantize(const DequantizeProblem& problem, cudaStream_t stream);

}  // namespace nvfp4
