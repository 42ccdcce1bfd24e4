// Attention for one new token of each sequence, with its norms, its rotation and the cache's append.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/common/portable.h"

namespace nvfp4 {

constexpr int kMaxAttentionHeadDim = 512;
constexpr int kMaxAttentionCluster = 8, kMaxAttentionWarps = 8;

// A partial result is the unnormalized output of a head, then its largest score, its sum and two unused
// floats.
NVFP4_INLINE constexpr int attention_partial_floats(int head_dim) { return head_dim + 4; }

// The new token's queries, keys or values: for each sequence, `stride` elements that start with the heads.
struct AttentionInput {
  const void* data = nullptr;
  int64_t stride = 0;
  const void* gain = nullptr;  // [head_dim], of the RMS norm.
  bool normalized = false;
};

struct AttentionProblem {
  DType type;  // bfloat16 or float16.
  int batch, kv_heads, group, head_dim;
  AttentionInput q, k, v;  // Without k and v, the cache holds the token already.
  bool gated;              // Each head of q is followed by a gate, whose sigmoid multiplies its output.
  float scale, norm_epsilon, gain_offset;

  // [batch, rotary_dim], for the first features of q and k. The first half of sin is negated.
  const float *cos, *sin;
  int rotary_dim;

  // [batch, capacity, kv_heads, head_dim]: ring buffers, with position p at p % capacity.
  const void *keys, *values;
  void *new_keys, *new_values;  // With k and v. They are the same buffers, except where XLA passes slices.
  int capacity;
  const int32_t* positions;  // [batch]

  void* out;  // [batch, kv_heads x group x head_dim]

  int warps;  // Of a block: 4 or 8.

  // How many blocks share a KV head's tokens. They are one cluster, or else merged by a second launch.
  int splits;
  bool clustered;
  float* partials;  // For that launch: [batch x kv_heads x group, splits, attention_partial_floats].
};

cudaError_t load_attention();
cudaError_t launch_attention(const AttentionProblem& problem, cudaStream_t stream);

}  // namespace nvfp4
