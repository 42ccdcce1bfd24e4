// The benchmarks' yardstick: a kernel that only reads. No matmul over as many bytes can be faster.
#include <cstdint>

#include "kernels/common/launch.cuh"

namespace nvfp4 {
namespace {

constexpr int kThreads = 256;
constexpr int kLoads = 4;  // In flight in each thread, 16 bytes each.

__global__ void __launch_bounds__(kThreads) read_floor(const uint4* data, int64_t vectors, uint32_t* sink) {
  uint4 loaded[kLoads] = {};
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int64_t index = (int64_t{blockIdx.x} * kLoads + i) * kThreads + threadIdx.x;
    uint4& v = loaded[i];
    if (index < vectors) {
      asm("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
          : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
          : "l"(data + index));
    }
  }
  uint32_t mixed = 0;
#pragma unroll
  for (const uint4& v : loaded) mixed ^= v.x ^ v.y ^ v.z ^ v.w;
  if (mixed == 0x9E3779B9) *sink = mixed;  // Almost never, but the compiler must keep the loads.
}

}  // namespace

cudaError_t load_read_floor() { return load_listed_kernels(); }

cudaError_t launch_read_floor(const void* data, int64_t vectors, uint32_t* sink, cudaStream_t stream) {
  return launch_1d(preloaded<read_floor>(), ceil_div(vectors, kThreads * kLoads), kThreads, stream,
                   static_cast<const uint4*>(data), vectors, sink);
}

}  // namespace nvfp4
