// Merges the partial results of a softmax over disjoint sets of keys, always in the same order.
#pragma once

#include <cfloat>

#include "kernels/attention_sm80/token.cuh"
#include "kernels/ptx/sm80.cuh"

namespace nvfp4::attention {

// The largest score of no keys. It is finite, so that the difference of two is not NaN.
constexpr float kNoScore = -FLT_MAX;

// Four features of a head. Quad i holds those that the MMA leaves in one lane: 8 (i / 2) + i % 2 + {0, 2, 4,
// 6}.
struct Partial {
  float4 out = {};
  float largest = kNoScore;  // Scores are in units of log2.
  float sum = 0;
};

// exp2f spends three more instructions on results that are too small to matter here.
__device__ __forceinline__ float power_of_2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <int kCount>
__device__ __forceinline__ Partial merge(const Partial (&parts)[kCount]) {
  Partial total;
#pragma unroll
  for (const Partial& part : parts) total.largest = fmaxf(total.largest, part.largest);
#pragma unroll
  for (const Partial& part : parts) {
    const float w = power_of_2(part.largest - total.largest);
    total.out = total.out + float4{part.out.x * w, part.out.y * w, part.out.z * w, part.out.w * w};
    total.sum += part.sum * w;
  }
  return total;
}

// Merges the kCount rows at `rows + i * stride`. From `count` on, they are left out.
template <int kCount, bool kAligned = true>
__device__ __forceinline__ Partial merge_rows(const float* rows, int stride, int count, int dim, int quad) {
  const auto load = [](const float* from) {
    return kAligned ? *reinterpret_cast<const float4*>(from) : bit_cast<float4>(load_16_bytes(from));
  };
  Partial parts[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float* row = rows + min(i, count - 1) * stride;
    const float4 statistics = load(row + dim);
    parts[i] = {load(row + 4 * quad), i < count ? statistics.x : -INFINITY, statistics.y};
  }
  return merge(parts);
}

// Normalizes, gates and stores a quad of the result.
template <class T, bool kAligned>
__device__ __forceinline__ void store_result(const AttentionProblem& p, int sequence, int head, int quad,
                                             const Partial& total) {
  const int d = 8 * (quad / 2) + quad % 2;
  const float out[] = {total.out.x, total.out.y, total.out.z, total.out.w};
  const T* gate = static_cast<const T*>(p.q.data) + sequence * p.q.stride + (2 * head + 1) * p.head_dim + d;
  T* to = static_cast<T*>(p.out) + (int64_t{sequence} * p.kv_heads * p.group + head) * p.head_dim + d;
  float factors[4];
#pragma unroll
  for (float& factor : factors) factor = __fdividef(1, total.sum);
  if (p.gated) {
#pragma unroll
    for (int j = 0; j < 4; ++j)
      factors[j] *= __fdividef(1, 1 + __expf(-static_cast<float>(load_global<T, kAligned>(gate + 2 * j))));
  }
#pragma unroll
  for (int j = 0; j < 4; ++j) store_global<kAligned>(to + 2 * j, static_cast<T>(out[j] * factors[j]));
}

}  // namespace nvfp4::attention
