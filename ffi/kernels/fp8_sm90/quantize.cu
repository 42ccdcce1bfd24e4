// Rounds each row of x to E4M3 under its own scale, after gathering and normalizing it.
//
// A block takes a row, and a thread the 16 values that make one vector of the result: four consecutive ones
// from each of four scale blocks. That is the order in which the FP8 kernel's lanes hold their weights.
// They stay in registers between the passes (kKeeps), unless the row is too long or not aligned.
#include "kernels/common/elements.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/fp8_sm90/operands.cuh"
#include "kernels/ptx/cluster_sm90.cuh"

namespace nvfp4 {
namespace fp8 {
namespace {

constexpr int kMaxThreads = 1024;
constexpr float kLargest = 448;

struct QuantizeParameters {
  const void* x;
  const int32_t* gather;
  int32_t x_rows, k;
  OptionalOperand gain;
  float epsilon, offset;
  Fp8Rows result;
};

using Values = float[4][4];

template <class T, bool kAligned>
__device__ __forceinline__ void load_values(const void* array, int vector, Values& values) {
  const T* first = static_cast<const T*>(array) + vector / 4 * 64 + vector % 4 * 4;
  if (kAligned || is_aligned(array, 16)) {
#pragma unroll
    for (int i = 0; i < 4; ++i) elements::load_aligned(first + 16 * i, values[i]);
  } else {
#pragma unroll 1  // Unrolled, the bytes in flight would not fit in the registers.
    for (int i = 0; i < 16; ++i) {
      const float next = load_global<T, false>(first + i / 4 * 16 + i % 4);
#pragma unroll
      for (int j = 0; j < 16; ++j) values[j / 4][j % 4] = i == j ? next : values[j / 4][j % 4];
    }
  }
}

// Every thread gets the block's result. `partials` has a place for each warp, and serves once.
template <class T, class Reduce>
__device__ __forceinline__ T reduce_block(T value, T* partials, Reduce reduce_warp) {
  value = reduce_warp(value);
  if (threadIdx.x % 32 == 0) partials[threadIdx.x / 32] = value;
  __syncthreads();
  return reduce_warp(threadIdx.x % 32 < blockDim.x / 32 ? partials[threadIdx.x % 32] : 0);
}

template <class T, bool kNorm, bool kKeeps>
__global__ void __launch_bounds__(kMaxThreads) nvfp4_fp8_quantize(const QuantizeParameters p) {
  __shared__ float sums[32];
  __shared__ uint32_t maxima[32];
  start_next_kernel();
  const int64_t m = blockIdx.x;
  const int64_t source = p.gather ? min(max(load_anywhere(p.gather + m), 0), p.x_rows - 1) : m;
  const T* x = static_cast<const T*>(p.x) + source * p.k;
  const int vectors = p.k / 16;

  Values values = {};
  if (kKeeps && threadIdx.x < vectors) load_values<T, true>(x, threadIdx.x, values);
  // Visits the thread's vectors. It applies `prepare` to those that it reads again.
  auto for_each_vector = [&](auto prepare, auto visit) {
    if (kKeeps && threadIdx.x < vectors) visit(threadIdx.x);
#pragma unroll 1
    for (int vector = threadIdx.x; !kKeeps && vector < vectors; vector += blockDim.x)
      load_values<T, false>(x, vector, values), prepare(vector), visit(vector);
  };

  float inverse_rms;
  auto normalize = [&](int vector) {
    if constexpr (kNorm) {
      Values gain = {};
      if (p.gain.data) {
        p.gain.type == DType::kBF16  ? load_values<__nv_bfloat16, kKeeps>(p.gain.data, vector, gain)
        : p.gain.type == DType::kF16 ? load_values<__half, kKeeps>(p.gain.data, vector, gain)
                                     : load_values<float, kKeeps>(p.gain.data, vector, gain);
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        float& value = values[i / 4][i % 4];
        value = static_cast<T>(value * inverse_rms * (p.gain.data ? gain[i / 4][i % 4] + p.offset : 1));
      }
    }
  };
  if constexpr (kNorm) {
    float sum = 0;
    for_each_vector([](int) {},
                    [&](int) {
#pragma unroll
                      for (int i = 0; i < 16; ++i) sum += values[i / 4][i % 4] * values[i / 4][i % 4];
                    });
    sum = reduce_block(sum, sums, warp_sum);
    inverse_rms = rsqrtf(sum / p.k + p.epsilon);
    if (kKeeps && threadIdx.x < vectors) normalize(threadIdx.x);
  }

  uint32_t bits = 0;  // Compared as integers, a NaN wins.
  for_each_vector(normalize, [&](int) {
#pragma unroll
    for (int i = 0; i < 16; ++i) bits = max(bits, __float_as_uint(values[i / 4][i % 4]) & 0x7FFFFFFF);
  });
  const float largest = __uint_as_float(
      reduce_block(bits, maxima, [](uint32_t value) { return __reduce_max_sync(kAllLanes, value); }));
  const float own = largest <= FLT_MAX ? fmaxf(largest / kLargest, FLT_MIN) : NAN;
  const float scale = p.result.given_scales ? load_anywhere(p.result.given_scales + m) : own,
              factor = 1 / scale;
  if (threadIdx.x == 0) p.result.scales[m] = scale;

  for_each_vector(normalize, [&](int vector) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* v = values[i];
      words[i] = round_to_e4m3(v[0] * factor, v[1] * factor, v[2] * factor, v[3] * factor);
    }
    reinterpret_cast<uint4*>(p.result.values + m * p.k)[vector] = {words[0], words[1], words[2], words[3]};
  });
}

template <class T, bool kNorm>
auto kernel_for(bool keeps) {
  return keeps ? preloaded<nvfp4_fp8_quantize<T, kNorm, true>>()
               : preloaded<nvfp4_fp8_quantize<T, kNorm, false>>();
}

}  // namespace
}  // namespace fp8

cudaError_t load_fp8_quantize() { return load_listed_kernels(); }

cudaError_t launch_fp8_quantize(const MatmulProblem& problem, Fp8Rows x, cudaStream_t stream) {
  using namespace fp8;
  const Fusion& f = problem.fusion;
  const QuantizeParameters p = {problem.x,   f.gather,       f.x_rows,      int32_t(problem.k),
                                f.norm_gain, f.norm_epsilon, f.norm_offset, x};
  const int vectors = problem.k / 16;
  const int threads = ceil_div(ceil_div(vectors, ceil_div(vectors, kMaxThreads)), 32) * 32;
  const bool keeps = vectors <= kMaxThreads && is_aligned(problem.x, 16) && is_aligned(f.norm_gain.data, 16);
  const auto kernel = with_type(problem.x_type, [&](auto t) {
    using T = decltype(t);
    return f.forms & kNorm ? kernel_for<T, true>(keeps) : kernel_for<T, false>(keeps);
  });
  return launch_1d(kernel, problem.m, threads, stream, p);
}

}  // namespace nvfp4
