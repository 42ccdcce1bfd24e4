// An RMS norm and a router's logits for a few tokens, on CUDA cores. jax_nvfp4/models/_router.py is the
// specification.
//
//   who      owns
//   block    one token and kExperts experts. It computes the token's norm itself, which costs less than a
//   launch thread   8 consecutive k of every kThreads * 8
//
// The time is that of one trip to memory, so the first loads of the weight are issued before the norm is
// known.
#include "kernels/common/elements.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/routing_sm80/routing.h"

namespace nvfp4 {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps, kExperts = 4, kRun = RouterProblem::kStepK;

// One thread's run of k in each operand.
template <class T>
struct Runs {
  uint4 x = {}, scale = {}, weights[kExperts] = {};

  __device__ Runs(const RouterProblem& p, int k) {
    if (k >= p.k) return;
    auto load = [&](const void* matrix, int64_t row) {
      return load_16_bytes(static_cast<const T*>(matrix) + row * p.k + k);
    };
    x = load(p.x, blockIdx.y), scale = load(p.scale, 0);
#pragma unroll
    for (int e = 0; e < kExperts; ++e)
      weights[e] = load(p.weight, min(int(blockIdx.x) * kExperts + e, p.experts - 1));
  }
};

template <class T>
struct Floats {
  float at[kRun];

  __device__ explicit Floats(const uint4& run) {
    elements::load_aligned(reinterpret_cast<const T*>(&run), at);
  }

  __device__ float dot(const Floats& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) sum = fmaf(at[i], other.at[i], sum);
    return sum;
  }
};

__device__ __forceinline__ float sum_of(const float (&partials)[kWarps]) {
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) sum += partials[warp];
  return sum;
}

template <class T>
__global__ void __launch_bounds__(kThreads) nvfp4_router(const __grid_constant__ RouterProblem p) {
  __shared__ float warp_squares[kWarps], warp_logits[kExperts][kWarps];
  const int warp = threadIdx.x / 32, first_k = threadIdx.x * kRun;
  const int64_t row = int64_t{blockIdx.y} * p.k;
  Runs<T> runs(p, first_k);

  float squares = Floats<T>(runs.x).dot(Floats<T>(runs.x));
  for (int k = first_k + kThreads * kRun; k < p.k; k += kThreads * kRun) {
    const Floats<T> x(load_16_bytes(static_cast<const T*>(p.x) + row + k));
    squares += x.dot(x);
  }
  squares = warp_sum(squares);
  if (threadIdx.x % 32 == 0) warp_squares[warp] = squares;
  __syncthreads();
  const float inverse_rms = rsqrtf(sum_of(warp_squares) / p.k + p.epsilon);

  float logits[kExperts] = {};
  for (int k = first_k; k < p.k; k += kThreads * kRun) {
    const Runs<T> next(p, k + kThreads * kRun);
    const Floats<T> scale(runs.scale);
    Floats<T> x(runs.x);
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      x.at[i] = float(T(x.at[i] * (inverse_rms * fmaf(scale.at[i], p.multiplier, p.offset))));
#pragma unroll
    for (int e = 0; e < kExperts; ++e) logits[e] += x.dot(Floats<T>(runs.weights[e]));
    if (blockIdx.x == 0) {
      T* const normalized = static_cast<T*>(p.normalized) + row + k;
      is_aligned(normalized, 16) ? elements::store_aligned(normalized, x.at)
                                 : elements::store_partial(normalized, kRun, x.at);
    }
    runs = next;
  }

#pragma unroll
  for (int e = 0; e < kExperts; ++e) {
    const float sum = warp_sum(logits[e]);
    if (threadIdx.x % 32 == 0) warp_logits[e][warp] = sum;
  }
  __syncthreads();
  if (const int expert = blockIdx.x * kExperts + threadIdx.x; threadIdx.x < kExperts && expert < p.experts) {
    store_anywhere(p.logits + int64_t{blockIdx.y} * p.experts + expert, sum_of(warp_logits[threadIdx.x]));
  }
}

}  // namespace

cudaError_t load_router() { return load_listed_kernels(); }

cudaError_t launch_router(const RouterProblem& problem, cudaStream_t stream) {
  const auto kernel = problem.type == DType::kF16 ? preloaded<nvfp4_router<__half>>()
                                                  : preloaded<nvfp4_router<__nv_bfloat16>>();
  return launch(kernel, {dim3(ceil_div(problem.experts, kExperts), problem.tokens), dim3(kThreads)}, stream,
                problem);
}

}  // namespace nvfp4
