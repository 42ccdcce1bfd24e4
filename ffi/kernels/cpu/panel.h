// Consecutive rows of a packed weight, and how they are decoded.
#pragma once

#include <algorithm>
#include <cstring>

#include "kernels/cpu/path.h"

#define NVFP4_KERNEL [[gnu::noinline]] NVFP4_TARGET
#define NVFP4_PART [[gnu::always_inline]] NVFP4_TARGET

namespace nvfp4::cpu {

template <class Isa>
struct Panel {
  static constexpr int kStepVectors = kStepK * sizeof(float) / sizeof(typename Isa::Vector);
  using Step = typename Isa::Vector[kStepVectors];

  const int64_t code_bytes, scale_bytes;  // Of a row.
  const uint8_t *const codes, *const scales;
  const int64_t n;

  // `first` counts rows through the whole stack.
  Panel(const uint8_t* all_codes, const uint8_t* all_scales, int64_t k, int64_t first, int64_t n)
      : code_bytes(k / 2),
        scale_bytes(ceil_div(k, 16)),
        codes(all_codes + first * code_bytes),
        scales(all_scales + first * scale_bytes),
        n(n) {}

  int64_t steps() const { return ceil_div(code_bytes, 16); }
  int64_t whole_steps() const { return code_bytes / 16; }

  // A tile that overhangs the panel repeats its last row.
  const uint8_t* codes_of(int64_t row) const { return codes + std::min(row, n - 1) * code_bytes; }
  const uint8_t* scales_of(int64_t row) const { return scales + std::min(row, n - 1) * scale_bytes; }

  // Decodes a row's last step where K ends inside it, with zeros after the end.
  NVFP4_KERNEL void decode_partial(int64_t row, Step& weights) const {
    uint8_t last_codes[16] = {}, last_scales[2] = {};
    const int64_t step = whole_steps();
    memcpy(last_codes, codes_of(row) + 16 * step, code_bytes - 16 * step);
    memcpy(last_scales, scales_of(row) + 2 * step, scale_bytes - 2 * step);
    Isa::decode(last_codes, last_scales, weights);
  }

  // Decodes `count` steps of a row from `first` on, and prefetches as many of `next_row` from `next_first`
  // on.
  NVFP4_PART void decode(int64_t row, int64_t first, int count, Step* weights, int64_t next_row,
                         int64_t next_first) const {
    const uint8_t *from_codes = codes_of(row) + 16 * first, *from_scales = scales_of(row) + 2 * first;
    const uint8_t* next_codes = codes_of(next_row) + 16 * next_first;
    __builtin_prefetch(scales_of(next_row) + 2 * next_first);
    const int whole = std::min<int64_t>(count, whole_steps() - first);
    for (int step = 0; step < whole; ++step) {
      __builtin_prefetch(next_codes + 16 * step);
      Isa::decode(from_codes + 16 * step, from_scales + 2 * step, weights[step]);
    }
    if (whole < count) decode_partial(row, weights[whole]);
  }
};

}  // namespace nvfp4::cpu
