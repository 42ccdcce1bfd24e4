// One split of attention on one thread, for any instruction set.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/cpu/attention.h"
#include "kernels/cpu/elements.h"
#include "kernels/cpu/panel.h"

namespace nvfp4::cpu {

// `scratch` is one head, which ends in its zeros, and then [group, kSplitEntries] for the scores.
template <class Isa>
NVFP4_KERNEL void attend(const AttentionProblem& p, const Split& split, float* scratch) {
  using Vector = typename Isa::Vector;
  const int64_t vectors = split.width * sizeof(float) / sizeof(Vector), stride = p.kv_heads * p.head_dim;
  const Vector* const head = reinterpret_cast<Vector*>(scratch);
  const Vector* const queries = reinterpret_cast<const Vector*>(split.queries);
  Vector* const mixed = reinterpret_cast<Vector*>(split.mixed);
  const auto scores = reinterpret_cast<float (*)[kSplitEntries]>(scratch + split.width);

  for (int entry = 0; entry < split.entries; ++entry) {
    load_floats(p.keys, p.type, split.first + entry * stride, p.head_dim, scratch);
    for (int64_t g = 0; g < p.group; ++g) {
      Vector products = {};
      for (int64_t i = 0; i < vectors; ++i) products = Isa::fma(queries[g * vectors + i], head[i], products);
      scores[g][entry] = Isa::sum(products) * p.scale;
    }
  }

  for (int64_t g = 0; g < p.group; ++g) {
    float largest = std::numeric_limits<float>::lowest(), sum = 0;
    for (int entry = 0; entry < split.entries; ++entry) largest = std::max(largest, scores[g][entry]);
    for (int entry = 0; entry < split.entries; ++entry)
      sum += scores[g][entry] = std::exp(scores[g][entry] - largest);
    split.largest[g] = largest, split.sum[g] = sum;
  }

  std::fill_n(split.mixed, p.group * split.width, 0.0f);
  for (int entry = 0; entry < split.entries; ++entry) {
    load_floats(p.values, p.type, split.first + entry * stride, p.head_dim, scratch);
    for (int64_t g = 0; g < p.group; ++g) {
      const Vector weight = Isa::broadcast(scores[g][entry]);
      Vector* const sums = mixed + g * vectors;
      for (int64_t i = 0; i < vectors; ++i) sums[i] = Isa::fma(weight, head[i], sums[i]);
    }
  }
}

}  // namespace nvfp4::cpu
