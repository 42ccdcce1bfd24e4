// A vector path: the kernels, compiled for one instruction set.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>

#include "kernels/common/problem.h"
#include "kernels/cpu/attention.h"

#define NVFP4_UNROLLED _Pragma("GCC unroll 32")

namespace nvfp4::cpu {

// Every path decodes two blocks of a weight's row at a time.
constexpr int kStepK = 32;

// The results that are summed before any is stored: the most rows of a RowBlock, by a panel of columns.
constexpr int kBlockM = 64, kPanelN = 48;

constexpr int kMostLanes = 16;

using Floats = std::unique_ptr<float, decltype(&free)>;

// Memory that is aligned for any vector, or null if there is not enough.
inline Floats allocate_floats(int64_t count) {
  constexpr size_t kAlignment = kMostLanes * sizeof(float);
  return {static_cast<float*>(aligned_alloc(kAlignment, ceil_div(count, kMostLanes) * kAlignment)), free};
}

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

// Rows of x that meet one matrix.
struct RowBlock {
  Range rows;
  int64_t group;
};

// One thread's memory. Both parts are aligned for any vector.
struct Scratch {
  float* x;     // The rows, each padded to whole steps
  float* sums;  // rows x kPanelN x kMostLanes
};

struct Kernel {
  // Converts rows of x to the form that `multiply` reads.
  void (*pack)(const MatmulProblem&, const RowBlock&, const Scratch&);
  // Computes these columns, counted through all the results, for packed rows.
  void (*multiply)(const MatmulProblem&, const RowBlock&, Range columns, const Scratch&);
};

// y [n] = x [k] * w, where w is [k, n] or, if `k_is_last`, [n, k]. Any array may start at any byte.
struct DenseProblem {
  DType type;
  int64_t n, k;
  bool k_is_last;
  const void *x, *w;
  void* y;
};

struct Path {
  const char* name;
  bool (*is_supported)();
  Kernel matmul, transposed;
  void (*attend)(const AttentionProblem&, const Split&, float* scratch);
  // x is in float32, padded to whole steps.
  void (*dense)(const DenseProblem&, const float* x, Range columns);
};

extern const Path kAvx512, kAvx2, kNeon, kPortable;

}  // namespace nvfp4::cpu
