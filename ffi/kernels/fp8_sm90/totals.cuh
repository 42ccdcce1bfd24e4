// Keeps long sums accurate. The tensor cores keep only 14 bits of an FP8 sum, and truncate each product to
// fit, so the accumulators must stay small. Every few chunks they are moved into totals.
//
// That takes the tensor cores' time, even while another warpgroup multiplies. Each halving of the interval
// halves the error of sums whose terms all have one sign, and takes a third off that of other sums.
#pragma once

#include <type_traits>

#include "kernels/common/unpack.cuh"

namespace nvfp4::fp8 {

// A float32 total for each accumulator.
template <int kCount>
class WideTotals {
 public:
  static constexpr uint32_t kInterval = 2;  // Chunks.

  // Leaves the accumulators small. The totals are still zero for the `first` call.
  __device__ __forceinline__ void take_from(float (&accumulators)[kCount], bool) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) totals_[i] += accumulators[i], accumulators[i] = 0;
  }

  // Makes the accumulators the whole sums.
  __device__ __forceinline__ void add_to(float (&accumulators)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) accumulators[i] += totals_[i];
  }

 private:
  float totals_[kCount] = {};
};

// The same in half the registers, for more instructions. It keeps the top 16 bits of each total, and the rest
// goes back into the accumulator. Nothing is lost.
template <int kCount>
class NarrowTotals {
 public:
  static constexpr uint32_t kInterval = 4;

  __device__ __forceinline__ void take_from(float (&accumulators)[kCount], bool first) {
    if (!first) add_to(accumulators);
    for_each_pair(accumulators, [](uint32_t& tops, float& low, float& high) {
      tops = permute_bytes(__float_as_uint(low), __float_as_uint(high), 0x7632);
      add(tops, -1, low, high);
    });
  }

  __device__ __forceinline__ void add_to(float (&accumulators)[kCount]) {
    for_each_pair(accumulators, [](uint32_t& tops, float& low, float& high) { add(tops, 1, low, high); });
  }

 private:
  // The high top is read with the low one still below it, which the accumulator then makes up for. Where
  // the high one is zero, that reads as a subnormal, and is flushed.
  static __device__ __forceinline__ void add(uint32_t tops, int sign, float& low, float& high) {
    const float top = __uint_as_float(tops), bottom = __uint_as_float(tops << 16);
    asm volatile("add.ftz.f32 %0, %0, %1;" : "+f"(low) : "f"(sign > 0 ? bottom : -bottom));
    asm volatile("add.ftz.f32 %0, %0, %1;" : "+f"(high) : "f"(sign > 0 ? top : -top));
  }

  // A pair has one m, so that no row of x touches another's result.
  template <class Visit>
  __device__ __forceinline__ void for_each_pair(float (&accumulators)[kCount], Visit visit) {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i)
      visit(tops_[i], accumulators[2 * i - i % 2], accumulators[2 * i - i % 2 + 2]);
  }

  uint32_t tops_[kCount / 2] = {};
};

template <class Traits, int kCount = Traits::kAccumulators>
using Totals = std::conditional_t<Traits::kHasWideTotals, WideTotals<kCount>, NarrowTotals<kCount>>;

}  // namespace nvfp4::fp8
