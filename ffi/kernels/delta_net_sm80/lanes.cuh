// Loads and stores a lane's run of elements, at any address.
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

template <class... Pointers>
bool all_aligned(Pointers... pointers) {
  return (is_aligned(pointers, 16) && ...);
}

}  // namespace nvfp4
