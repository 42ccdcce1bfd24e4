// What a matmul kernel is asked to compute, as plain data. Nothing here knows of XLA, Python or CUDA.
#pragma once

#include <cstdint>

namespace nvfp4 {

enum class DType : int { kBF16, kF16, kF32 };

constexpr int size_of(DType type) { return type == DType::kF32 ? 4 : 2; }

// y = x * dequantize(w)^T + bias. Every array is dense, row-major and 16-byte aligned.
//
// With `group_sizes`, w is a stack of `groups` matrices, and consecutive runs of x's rows meet consecutive
// matrices. A negative size counts as 0, the runs stop at row m, and rows after the last run give zeros.
struct MatmulProblem {
  int64_t m, n, k;
  const void* x;  // [m, k]
  DType x_type;
  const uint8_t* codes;         // [groups, n, k / 2], E2M1, the even column in the low nibble
  const uint8_t* block_scales;  // [groups, n, ceil(k / 16)], E4M3
  const float* row_scales;      // [groups, n]
  const void* bias;             // [n], or null
  DType bias_type;
  void* y;  // [m, n]
  DType y_type;
  const int32_t* group_sizes = nullptr;  // [groups], on the device
  int groups = 1;
};

}  // namespace nvfp4
