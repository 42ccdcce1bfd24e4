// What the two kernels of the chunked delta rule share. jax_nvfp4/models/_delta_rule.py has the notation.
#pragma once

#include "kernels/delta_net_sm80/delta_net.h"
#include "kernels/delta_net_sm80/lanes.cuh"

namespace nvfp4 {

// What a chunk of one head needs that does not depend on the state.
struct __align__(16) ChunkSummary {
  // A lower triangular matrix as its blocks of 8 x 8: top left, bottom left and bottom right.
  struct Triangle {
    float blocks[3][8][8];
  };
  Triangle solve;                 // (I + A)^-1 beta
  Triangle scores;                // D * Q K^T
  float from_start[kDeltaChunk];  // c
  float to_end[kDeltaChunk];      // D_last
};
static_assert(sizeof(ChunkSummary) == kDeltaSummaryFloats * sizeof(float) && kDeltaChunk == 16);

// The MMA truncates its operands. This adds half of TF32's last place on average, so that it rounds without
// bias. A conversion would take three instructions.
__device__ __forceinline__ float round_to_tf32(float x) { return x * (1 + 0x1.7p-12f); }

template <int kCount>
__device__ __forceinline__ void round_to_tf32(const float (&from)[kCount], float (&to)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) to[i] = round_to_tf32(from[i]);
}

// sums [16, 8] += a [16, 8] b [8, 8]. Lane 4 g + t holds the columns 2 t and 2 t + 1 of the rows g and g + 8
// of both `sums` and `a`, so one product's result is the next one's operand. It holds those rows of b's
// column g.
__device__ __forceinline__ void mma_tf32(float (&sums)[4], const float (&a)[4], float b0, float b1) {
  const auto bits = [](float x) { return __float_as_uint(x); };
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(bits(a[0])), "r"(bits(a[2])), "r"(bits(a[1])), "r"(bits(a[3])), "r"(bits(b0)), "r"(bits(b1)));
}

cudaError_t launch_delta_summaries(const DeltaScanProblem& problem, bool aligned, cudaStream_t stream);

}  // namespace nvfp4
