// The fused forms around a product, in scalar code that each path compiles for its own vectors.
//
// jax_nvfp4/_format/fusion.py is their specification.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/cpu/elements.h"
#include "kernels/cpu/path.h"

namespace nvfp4::cpu {

// One row of the product's left side: gathered from x, and normalized.
class InputRow {
 public:
  InputRow() = default;

  [[gnu::always_inline]] InputRow(const MatmulProblem& p, int64_t m) {
    const Fusion& f = p.fusion;
    start_ = p.k * (f.gather ? std::clamp(load<int32_t>(f.gather, m), 0, f.x_rows - 1) : m);
    if (!(f.forms & kNorm)) return;
    float squares[kStepK] = {}, values[kStepK], total = 0;
    for (int64_t k = 0; k < p.k; k += kStepK) {
      load_step(p.x, p.x_type, start_ + k, p.k - k, values);
      for (int i = 0; i < kStepK; ++i) squares[i] += values[i] * values[i];
    }
    for (float sum : squares) total += sum;
    inverse_rms_ = 1 / std::sqrt(total / p.k + f.norm_epsilon);
  }

  // Reads the step that starts at `k`, with zeros after K.
  [[gnu::always_inline]] void read(const MatmulProblem& p, int64_t k, float (&values)[kStepK]) const {
    const Fusion& f = p.fusion;
    load_step(p.x, p.x_type, start_ + k, p.k - k, values);
    if (!(f.forms & kNorm)) return;
    for (float& value : values) value *= inverse_rms_;
    if (f.norm_gain.data) {
      float gains[kStepK];
      load_step(f.norm_gain.data, f.norm_gain.type, k, p.k - k, gains);
      for (int i = 0; i < kStepK; ++i) values[i] *= gains[i] + f.norm_offset;
    }
    round_floats(p.x_type, kStepK, values);
  }

 private:
  [[gnu::always_inline]] static void load_step(const void* array, DType type, int64_t first, int64_t left,
                                               float (&values)[kStepK]) {
    if (left >= kStepK) return load_floats(array, type, first, kStepK, values);
    std::fill_n(values, kStepK, 0.0f);
    load_floats(array, type, first, left, values);
  }

  int64_t start_;
  float inverse_rms_;
};

// GELU's tanh form is gate * sigmoid(2u), which keeps its precision far below zero.
inline float activate(Activation activation, float gate) {
  if (activation == Activation::kGelu) return 0.5f * gate * std::erfc(gate * -0.70710678f);
  const float z = activation == Activation::kSilu ? gate : gate * (gate * gate * kGeluCubic + kGeluLinear);
  return gate / (1 + std::exp(-z));
}

// Adds any residual to `count` results of this weight, and stores them from y's element `first` on.
[[gnu::always_inline]] inline void store_results(const Fusion& f, const Weight& weight, int64_t first,
                                                 int count, float (&results)[kPanelN]) {
  if (f.residual.data) {
    float residuals[kPanelN];
    load_floats(f.residual.data, f.residual.type, first, count, residuals);
    for (int i = 0; i < count; ++i) results[i] += residuals[i];
  }
  store_floats(weight.epilogue.y, weight.epilogue.y_type, first, count, results);
}

}  // namespace nvfp4::cpu
