// What a matmul kernel is asked to compute, as plain data. Nothing here knows of XLA or Python.
#pragma once

#include <cstdint>

#include "kernels/common/epilogue.h"
#include "kernels/common/portable.h"

namespace nvfp4 {

// y = epilogue(x * w^T). Every array is dense and row-major, and may start at any byte: XLA passes slices
// and bitcasts in place.
//
// With `groups`, w is a stack of matrices, and consecutive runs of x's rows meet consecutive matrices. The
// runs are equal, or have the `group_sizes`. A negative size counts as 0, the runs stop at row m, and rows
// after the last run give zeros.
struct MatmulProblem {
  int64_t m, n, k;
  const void* x;  // [m, k]
  DType x_type;
  bool x_is_split;              // float32 x comes as bfloat16 [m, 2, k]: its high bits and the remainder.
  const uint8_t* codes;         // [groups, n, k / 2], E2M1, the even k in the low nibble
  const uint8_t* block_scales;  // [groups, n, ceil(k / 16)], E4M3
  Epilogue epilogue;
  const int32_t* group_sizes;  // [groups], on the device, or null
  int groups;                  // 0 for a dense product.
};

}  // namespace nvfp4
