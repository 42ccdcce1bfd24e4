// The two steps that send tokens to experts. Every array is dense and row-major, and may start at any byte.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/portable.h"

namespace nvfp4 {

// normalized = round(x / rms(x) * (scale * multiplier + offset)), and logits = normalized * weight^T.
struct RouterProblem {
  static constexpr int kMaxTokens = 65535, kStepK = 8;

  int tokens, experts, k;
  DType type;          // bfloat16 or float16, of all but the logits.
  const void* x;       // [tokens, k]
  const void* scale;   // [k]
  const void* weight;  // [experts, k]
  float epsilon, multiplier, offset;
  void* normalized;  // [tokens, k]
  float* logits;     // [tokens, experts]
};

// Each token chooses the experts of its top_k logits, and the choices are sorted by expert, stably.
struct RouteProblem {
  static constexpr int kMaxExperts = 512, kMaxTopK = 32, kMaxChoices = 1 << 30;

  int tokens, experts, top_k;
  bool normalize;        // Whether a token's weights are scaled to sum to 1.
  const float* logits;   // [tokens, experts]
  float* weights;        // [tokens, top_k]: the softmax of the logits, at the chosen experts
  int32_t* chosen;       // [tokens, top_k], from the largest logit down
  int32_t* positions;    // [tokens, top_k]: where each choice lies in the sorted order
  int32_t* gather;       // [tokens * top_k]: the token of each choice in that order
  int32_t* group_sizes;  // [experts]
};

cudaError_t load_router();
cudaError_t launch_router(const RouterProblem& problem, cudaStream_t stream);

cudaError_t load_route();
cudaError_t launch_route(const RouteProblem& problem, cudaStream_t stream);

}  // namespace nvfp4
