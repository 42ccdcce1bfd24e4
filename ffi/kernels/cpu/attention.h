// Attention for one new token of each sequence, with its norms, its rotation and the cache's append.
//
// jax_nvfp4/models/_attention/plain.py is its specification.
#pragma once

#include <cstdint>

#include "kernels/common/portable.h"

namespace nvfp4::cpu {

// The new token's queries, keys or values. Those of sequence b start at element offset + b * stride.
struct Heads {
  const void* data;
  int64_t offset, stride;
  const void* gain;  // [head_dim], of the RMS norm, or null.
  bool normalized;
};

// Every array is dense and row-major, and may start at any byte.
struct AttentionProblem {
  DType type;
  int64_t batch, capacity, kv_heads, group, head_dim, rotary_dim;
  Heads q, k, v;  // Without k and v, the cache holds the token already.
  bool gated;     // Each head of q is followed by a gate, whose sigmoid multiplies its output.
  float scale, norm_epsilon, gain_offset;
  const void *cos, *sin;  // float32 [batch, rotary_dim]. The first half of sin is negated.
  const void* positions;  // int32 [batch]
  void *keys, *values;    // [batch, capacity, kv_heads, head_dim], with position p at p % capacity.
  void* out;              // [batch, kv_heads, group, head_dim]
};

// A KV head's entries are cut into splits of this many, so a result does not depend on the threads.
constexpr int kSplitEntries = 256;

// What one KV head's group of queries makes of some entries of the cache, before the splits are merged.
// A head of floats is padded with zeros to `width`, and aligned for any vector.
struct Split {
  int64_t first;  // The cache's element that starts the first entry.
  int entries;
  int64_t width;
  const float* queries;  // [group, width]
  float* mixed;          // [group, width]: the values, summed with weights that are not normalized
  float *largest, *sum;  // [group]: the score that has the weight 1, and the sum of the weights
};

}  // namespace nvfp4::cpu
