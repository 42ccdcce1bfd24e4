#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/portable.h"

namespace nvfp4 {

// Every array is dense and row-major, and may start at any byte. k is even.
struct QuantizeProblem {
  int64_t batch, n, k;
  const void* a;  // [batch, n, k], or [batch, k, n] if `transposed`
  DType a_type;
  bool transposed;
  bool mse;                   // Search each block's scale, instead of taking absmax's.
  const float* given_scales;  // [batch, n]
  uint8_t* codes;             // [batch, n, k / 2]
  uint8_t* block_scales;      // [batch, n, ceil(k / 16)]
  float* row_scales;          // [batch, n]: the given scale, or NaN where the row holds a non-finite value
};

cudaError_t load_quantize();
cudaError_t launch_quantize(const QuantizeProblem& problem, cudaStream_t stream);

}  // namespace nvfp4
