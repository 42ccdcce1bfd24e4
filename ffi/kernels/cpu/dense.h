// One row times a dense matrix on one thread, for any instruction set. The matrix is read once, in place.
#pragma once

#include <algorithm>
#include <type_traits>

#include "kernels/cpu/elements.h"
#include "kernels/cpu/panel.h"

namespace nvfp4::cpu {

template <class T, int kLanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kLanes * sizeof(T))));
};

template <class Isa, DType kType>
class Dense {
  using Vector = typename Isa::Vector;
  using Step = typename Panel<Isa>::Step;
  static constexpr int kStepVectors = Panel<Isa>::kStepVectors, kLanes = kStepK / kStepVectors;
  static constexpr int kSize = size_of(kType);
  static constexpr int kPrefetchBytes = 4096;
  static constexpr int kPanelSteps = 128;

  // As load_floats does. Through memory, its half-width stores would stall the load of a whole vector.
  NVFP4_PART static Vector load_vector(const char* elements) {
    using Words = typename VectorOf<int32_t, kLanes>::Type;
    typename VectorOf<std::conditional_t<kSize == 4, int32_t, uint16_t>, kLanes>::Type stored;
    memcpy(&stored, elements, sizeof stored);
    const Words bits = __builtin_convertvector(stored, Words);
    if (kType != DType::kF16) return Vector(bits << (32 - 8 * kSize));
    const Words magnitude = bits & 0x7FFF;
    const Words normal = (magnitude << 13) + (112 << 23) + ((magnitude >= 0x7C00) & (112 << 23));
    const Words subnormal = Words(__builtin_convertvector(magnitude, Vector) * 0x1p-24f);
    return Vector((bits & 0x8000) << 16 | (magnitude < 0x400 ? subnormal : normal));
  }

  // Calls use(step, i, vector) for each vector of `count` elements, with zeros up to a whole step.
  template <class Use>
  NVFP4_PART static void for_each_vector(const char* elements, int64_t count, int64_t prefetch_bytes,
                                         Use use) {
    int64_t step = 0;
    for (; step < count / kStepK; ++step, elements += kStepK * kSize) {
      for (int line = 0; line < kStepK * kSize; line += 64)
        __builtin_prefetch(elements + prefetch_bytes + line);
      NVFP4_UNROLLED for (int i = 0; i < kStepVectors; ++i)
          use(step, i, load_vector(elements + i * kLanes * kSize));
    }
    if (count % kStepK == 0) return;
    char last[kStepK * kSize] = {};
    memcpy(last, elements, count % kStepK * kSize);
    NVFP4_UNROLLED for (int i = 0; i < kStepVectors; ++i)
        use(step, i, load_vector(last + i * kLanes * kSize));
  }

  NVFP4_KERNEL static void along_k(const DenseProblem& p, const Step* x, Range columns) {
    for (int64_t n = columns.begin; n < columns.end; ++n) {
      Step sums = {};
      for_each_vector(static_cast<const char*>(p.w) + n * p.k * kSize, p.k, kPrefetchBytes,
                      [&](int64_t step, int i, Vector w)
                          NVFP4_TARGET { sums[i] = Isa::fma(w, x[step][i], sums[i]); });
      NVFP4_UNROLLED for (int i = 1; i < kStepVectors; ++i) sums[0] += sums[i];
      const float sum = Isa::sum(sums[0]);
      store_floats(p.y, kType, n, 1, &sum);
    }
  }

  NVFP4_KERNEL static void along_n(const DenseProblem& p, const float* x, Range columns) {
    for (int64_t n = columns.begin; n < columns.end; n += kPanelSteps * kStepK) {
      const int width = std::min<int64_t>(kPanelSteps * kStepK, columns.end - n);
      Step sums[kPanelSteps] = {};
      for (int64_t k = 0; k < p.k; ++k) {
        const Vector factor = Isa::broadcast(x[k]);
        for_each_vector(static_cast<const char*>(p.w) + (k * p.n + n) * kSize, width, p.n * kSize,
                        [&](int64_t step, int i, Vector w)
                            NVFP4_TARGET { sums[step][i] = Isa::fma(w, factor, sums[step][i]); });
      }
      store_floats(p.y, kType, n, width, reinterpret_cast<const float*>(sums));
    }
  }

 public:
  static void multiply(const DenseProblem& p, const float* x, Range columns) {
    p.k_is_last ? along_k(p, reinterpret_cast<const Step*>(x), columns) : along_n(p, x, columns);
  }
};

template <class Isa>
void multiply_dense(const DenseProblem& p, const float* x, Range columns) {
  if (p.type == DType::kBF16) return Dense<Isa, DType::kBF16>::multiply(p, x, columns);
  if (p.type == DType::kF16) return Dense<Isa, DType::kF16>::multiply(p, x, columns);
  Dense<Isa, DType::kF32>::multiply(p, x, columns);
}

}  // namespace nvfp4::cpu
