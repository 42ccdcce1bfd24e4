// Marks each row's likeliest tokens, until their amounts reach the row's budget.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace nvfp4 {

struct LikeliestProblem {
  static constexpr int kMaxRows = 65535, kIndexBits = 24;
  static constexpr uint32_t kUnlimited = 1u << 31;

  int rows, tokens;
  const float* logits;      // [rows, tokens]
  const uint32_t* amounts;  // [rows, tokens]. A row's sum is less than kUnlimited.
  const uint32_t* budgets;  // [rows], from 1 up.
  bool* kept;               // [rows, tokens]
};

cudaError_t load_likeliest();
cudaError_t launch_likeliest(const LikeliestProblem& problem, cudaStream_t stream);

}  // namespace nvfp4
