// Gated DeltaNet, with a float32 state. jax_nvfp4/models/_delta_net.py and _delta_rule.py specify it.
//
// Every array is row-major, and may start at any byte. The state is updated in place.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/common/portable.h"

namespace nvfp4 {

constexpr int kDeltaDim = 128;                              // Of a key and of a value.
constexpr int kDeltaChunk = 16, kDeltaSummaryFloats = 416;  // A chunk's tokens, and its scratch memory.

struct DeltaState {
  int batch, key_heads, value_heads;  // Each key head serves several consecutive value heads.
  float* values;                      // [batch, value_heads, key, value]

  // The width of all queries, keys and values, in that order.
  NVFP4_INLINE int channels() const { return (2 * key_heads + value_heads) * kDeltaDim; }
  NVFP4_INLINE int key_head_of(int value_head) const { return value_head / (value_heads / key_heads); }
};

// One token of each sequence, through all that lies between a layer's projections.
struct DeltaStepProblem {
  DeltaState state;
  int hidden, taps;  // `hidden` is a multiple of 8.
  float norm_epsilon;
  DType type;                       // Of the arrays that name none.
  const void* x;                    // [batch, hidden]
  const void* projected;            // [batch, channels + value_heads * value]: then the output's gate
  const uint8_t* is_token;          // [batch]. Padding changes nothing.
  const int32_t* positions;         // [batch], not negative
  const void *a_weight, *b_weight;  // [value_heads, hidden]: the projections for the decay and for beta
  const void* conv_weight;          // [channels, taps]
  const float *a_log, *dt_bias;     // [value_heads]
  const void* norm_gain;            // [value]
  void* inputs;                     // [batch, taps, channels]: the convolution's ring, updated in place
  void* y;                          // [batch, value_heads * value]
};

// The gated delta rule alone, over many tokens.
struct DeltaScanProblem {
  DeltaState state;
  int length;
  const float *q, *k;             // [batch, length, key_heads, key]
  const float* v;                 // [batch, length, value_heads, value]
  const float *log_decay, *beta;  // [batch, length, value_heads]
  float* y;                       // As v.
  float* summaries;               // Scratch: [batch, chunks, value_heads, kDeltaSummaryFloats]

  NVFP4_INLINE int chunks() const { return ceil_div(length, kDeltaChunk); }
};

cudaError_t launch_delta_step(const DeltaStepProblem& problem, cudaStream_t stream);
cudaError_t launch_delta_scan(const DeltaScanProblem& problem, cudaStream_t stream);
cudaError_t load_delta_step();
cudaError_t load_delta_summaries();
cudaError_t load_delta_scan();

}  // namespace nvfp4
