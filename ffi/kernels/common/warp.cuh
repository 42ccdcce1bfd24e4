// Reductions over a whole warp. Every lane gets the same bits.
#pragma once

namespace nvfp4 {

constexpr unsigned kAllLanes = ~0u;

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

}  // namespace nvfp4
