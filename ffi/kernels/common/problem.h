// What a matmul kernel is asked to compute, as plain data. Nothing here knows of XLA or Python.
#pragma once

#include <cstdint>

#include "kernels/common/epilogue.h"
#include "kernels/common/portable.h"

namespace nvfp4 {

// What a call can fuse with its product. Forms is a set of these.
enum Form : unsigned {
  kNorm = 1,
  kSeveralResults = 2,
  kGated = 4,
  kResidual = 8,
  kGather = 16,
  kCombine = 32,
  kNormOffset = 64,
  kEveryForm = 127,
};
using Forms = unsigned;

constexpr int kMaxWeights = 3;

// One of the weights that share an x. Row i of group g is row g * group_rows + i of all its arrays.
struct Weight {
  const uint8_t *codes, *block_scales;
  Epilogue epilogue;  // Its y is [m, n]. Gate and up have the same one.
  int32_t n;
  int32_t group_rows;  // n, or 2n where gate and up are the halves of one weight.
};

// The weighted sum of experts' rows: y[t] = sum over j of weights[t, j] * rows[positions[t, j]] +
// residual[t]. `rows` is the product's y, which is then float32 scratch memory.
struct Combine {
  const int32_t* positions;  // [tokens, terms], clamped to the product's rows
  const float* weights;      // [tokens, terms]
  int32_t tokens, terms;
  OptionalOperand residual;  // [tokens, n]
  void* y;                   // [tokens, n]
  DType y_type;

  bool has_aligned_elements() const {
    return is_aligned(positions, 4) && is_aligned(weights, 4) && is_aligned(y, size_of(y_type)) &&
           residual.has_aligned_elements();
  }
};

// In order: gather x, normalize it, multiply by each weight, apply the activation, add the residual, combine.
struct Fusion {
  Forms forms;
  int weight_count;
  Weight weights[kMaxWeights];  // The first is the problem's own. With kGated they are gate and up.
  OptionalOperand norm_gain;    // [k]
  float norm_epsilon;
  float norm_offset;  // Added to the gain, in float32.
  Activation activation;
  OptionalOperand
      residual;           // [m, n], with one result. With kCombine it is the sum's, and kResidual is unset.
  const int32_t* gather;  // [m]: the row of x for each row of the product, clamped to x_rows
  int32_t x_rows;
  Combine combine;

  constexpr int results() const { return forms & kSeveralResults ? weight_count : 1; }
};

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
  Fusion fusion;               // Where it has forms, n is that of the first result.
};

}  // namespace nvfp4
