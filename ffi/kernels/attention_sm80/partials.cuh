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

// Merges `count` partials, the i-th of which is the row at `rows + i * stride`. kBatch are loaded at a time.
template <int kBatch, bool kAligned = true>
__device__ __forceinline__ Partial merge(const float* rows, int stride, int count, int dim, int quad) {
  const auto load = [](const float* from) {
    return kAligned ? *reinterpret_cast<const float4*>(from) : bit_cast<float4>(load_16_bytes(from));
  };
  Partial total;
  for (int first = 0; first < count; first += kBatch) {
    float4 out[kBatch], statistics[kBatch];
    float largest = total.largest;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float* row = rows + (first + i) * stride;
      out[i] = first + i < count ? load(row + 4 * quad) : float4{};
      statistics[i] = first + i < count ? load(row + dim) : float4{kNoScore};
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) largest = fmaxf(largest, statistics[i].x);
    const float kept = exp2f(total.largest - largest);
    total = {{total.out.x * kept, total.out.y * kept, total.out.z * kept, total.out.w * kept},
             largest,
             total.sum * kept};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float w = exp2f(statistics[i].x - largest);
      total.out = total.out + float4{out[i].x * w, out[i].y * w, out[i].z * w, out[i].w * w};
      total.sum += statistics[i].y * w;
    }
  }
  return total;
}

// Normalizes, gates and stores a quad of the result.
template <class T, bool kAligned>
__device__ __forceinline__ void store_result(const AttentionProblem& p, int sequence, int head, int quad,
                                             const Partial& total) {
  const int d = 8 * (quad / 2) + quad % 2;
  const float out[] = {total.out.x, total.out.y, total.out.z, total.out.w};
  const T* gate = static_cast<const T*>(p.q.data) + sequence * p.q.stride + (2 * head + 1) * p.head_dim + d;
  T* to = static_cast<T*>(p.out) + (int64_t{sequence} * p.kv_heads * p.group + head) * p.head_dim + d;
  float divisors[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const float opening =
        p.gated ? 1 + __expf(-static_cast<float>(load_global<T, kAligned>(gate + 2 * j))) : 1;
    divisors[j] = total.sum * opening;
  }
#pragma unroll
  for (int j = 0; j < 4; ++j)
    store_global<kAligned>(to + 2 * j, static_cast<T>(__fdividef(out[j], divisors[j])));
}

}  // namespace nvfp4::attention
