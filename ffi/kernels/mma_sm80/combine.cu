// y[t] = sum over j of weights[t, j] * rows[positions[t, j]] + residual[t], in the order of j.
//
// A thread owns kWidth adjacent n of one token. It loads kBatch rows before it adds any, since with few
// tokens the time is that of two dependent loads. From SM90 it starts during the product's last blocks, and
// waits for them only before it reads their rows.
#include "kernels/common/elements.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/mma_sm80/bits.cuh"
#include "kernels/mma_sm80/combine.h"
#include "kernels/ptx/cluster_sm90.cuh"

namespace nvfp4 {
namespace {

constexpr int kThreads = 128, kBatch = 8;

// A kWidth above 1 needs aligned operands, and divides n.
template <int kWidth>
__global__ void __launch_bounds__(kThreads)
    nvfp4_combine(const __grid_constant__ Combine c, const float* rows, int m, int n, uint32_t n_blocks) {
  constexpr bool kAligned = kWidth > 1;
  const int64_t token = blockIdx.x / n_blocks,
                column = int64_t{blockIdx.x % n_blocks * kThreads + threadIdx.x} * kWidth;
  if (column >= n) return;
  float sums[kWidth] = {};
  uint32_t residual[kWidth] = {};
  if (c.residual.data) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) residual[i] = load_bits<kAligned>(c.residual, token * n + column + i);
  }
#pragma unroll 1
  for (int first = 0; first < c.terms; first += kBatch) {
    float weights[kBatch], values[kBatch][kWidth];
    int positions[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const int64_t term = token * c.terms + min(first + j, c.terms - 1);
      positions[j] = load_global<int32_t, kAligned>(c.positions + term);
      weights[j] = load_global<float, kAligned>(c.weights + term);
    }
#if __CUDA_ARCH__ >= 900
    wait_for_previous_kernel();
#endif
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const int64_t row = min(max(positions[j], 0), m - 1);
      if constexpr (kAligned) {
        elements::load_aligned(rows + row * n + column, values[j]);
      } else {
        memcpy(values[j], reinterpret_cast<const char*>(rows) + (row * n + column) * sizeof(float),
               sizeof(float));
      }
    }
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i)
        sums[i] = first + j < c.terms ? fmaf(weights[j], values[j][i], sums[i]) : sums[i];
    }
  }
#pragma unroll
  for (int i = 0; i < kWidth; ++i)
    store_results<kAligned>({nullptr, {}, c.y, c.y_type}, token * n + column + i, 0, 1,
                            sums[i] + float_of(c.residual.type, residual[i]), 0);
}

}  // namespace

cudaError_t load_combine() { return load_listed_kernels(); }

cudaError_t launch_combine(const MatmulProblem& p, int capability, cudaStream_t stream) {
  if (!(p.fusion.forms & kCombine)) return cudaSuccess;
  const Combine& c = p.fusion.combine;
  const bool wide = p.n % 4 == 0 && is_aligned(p.epilogue.y, 16) && c.has_aligned_elements();
  const uint32_t n_blocks = ceil_div(p.n, kThreads * (wide ? 4 : 1));
  if (int64_t{c.tokens} * n_blocks > INT_MAX) return cudaErrorInvalidConfiguration;
  const auto kernel = wide ? preloaded<nvfp4_combine<4>>() : preloaded<nvfp4_combine<1>>();
  LaunchShape shape = {dim3(c.tokens * n_blocks), dim3(kThreads)};
  shape.overlaps_previous = capability >= 90;
  return launch(kernel, shape, stream, c, static_cast<const float*>(p.epilogue.y), int(p.m), int(p.n),
                n_blocks);
}

}  // namespace nvfp4
