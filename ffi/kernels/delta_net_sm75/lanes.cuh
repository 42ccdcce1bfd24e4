// What both DeltaNet kernels do with runs of elements and with groups of lanes.
#pragma once

#include "kernels/common/elements.cuh"

namespace nvfp4 {

template <bool kAligned, class T, int kCount>
__device__ __forceinline__ void load_run(const T* from, float (&to)[kCount]) {
  kAligned ? elements::load_aligned(from, to) : elements::load_partial(from, kCount, to);
}

template <bool kAligned, class T, int kCount>
__device__ __forceinline__ void store_run(T* to, const float (&from)[kCount]) {
  kAligned ? elements::store_aligned(to, from) : elements::store_partial(to, kCount, from);
}

// Gives each of kLanes consecutive lanes the sum of their values.
template <int kLanes>
__device__ __forceinline__ float sum_over_lanes(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

template <class... Pointers>
bool all_aligned(Pointers... pointers) {
  return (is_aligned(pointers, 16) && ...);
}

}  // namespace nvfp4
