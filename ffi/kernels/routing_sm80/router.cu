// An RMS norm and a router's logits for a few tokens, on CUDA cores. jax_nvfp4/models/_router.py is the
// specification.
//
//   who      owns
//   block    one token and kExperts experts. It repeats the token's norm, which saves a launch
//   thread   8 consecutive k of every 8 * blockDim.x. Up to K = 8192, that is one run
//
// The time is that of one trip to memory, so the weight's first loads are issued before the norm is known.
#include <algorithm>

#include "kernels/common/elements.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/routing_sm80/routing.h"

namespace nvfp4 {
namespace {

constexpr int kMaxWarps = 32, kExperts = 4, kRun = RouterProblem::kStepK;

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

// Adds one value of each warp. A whole warp calls it.
__device__ __forceinline__ float sum_of(const float (&partials)[kMaxWarps]) {
  const int lane = threadIdx.x % 32;
  return warp_sum(lane < blockDim.x / 32 ? partials[lane] : 0);
}

template <class T>
__global__ void __launch_bounds__(32 * kMaxWarps) nvfp4_router(const __grid_constant__ RouterProblem p) {
  __shared__ float warp_squares[kMaxWarps], warp_logits[kExperts][kMaxWarps];
  const int warp = threadIdx.x / 32, first_k = threadIdx.x * kRun, stride = blockDim.x * kRun;
  const int64_t row = int64_t{blockIdx.y} * p.k;
  Runs<T> runs(p, first_k);

  float squares = Floats<T>(runs.x).dot(Floats<T>(runs.x));
  for (int k = first_k + stride; k < p.k; k += stride) {
    const Floats<T> x(load_16_bytes(static_cast<const T*>(p.x) + row + k));
    squares += x.dot(x);
  }
  squares = warp_sum(squares);
  if (threadIdx.x % 32 == 0) warp_squares[warp] = squares;
  __syncthreads();
  const float inverse_rms = rsqrtf(sum_of(warp_squares) / p.k + p.epsilon);

  float logits[kExperts] = {};
  for (int k = first_k; k < p.k; k += stride) {
    if (k != first_k) runs = Runs<T>(p, k);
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
  }

#pragma unroll
  for (int e = 0; e < kExperts; ++e) {
    const float sum = warp_sum(logits[e]);
    if (threadIdx.x % 32 == 0) warp_logits[e][warp] = sum;
  }
  __syncthreads();
  for (int e = warp; e < kExperts; e += blockDim.x / 32) {
    const float logit = sum_of(warp_logits[e]);
    if (const int expert = blockIdx.x * kExperts + e; threadIdx.x % 32 == 0 && expert < p.experts) {
      store_anywhere(p.logits + int64_t{blockIdx.y} * p.experts + expert, logit);
    }
  }
}

}  // namespace

cudaError_t load_router() { return load_listed_kernels(); }

cudaError_t launch_router(const RouterProblem& problem, cudaStream_t stream) {
  const auto kernel = problem.type == DType::kF16 ? preloaded<nvfp4_router<__half>>()
                                                  : preloaded<nvfp4_router<__nv_bfloat16>>();
  const int warps = std::min(ceil_div(problem.k, 32 * kRun), kMaxWarps);
  return launch(kernel, {dim3(ceil_div(problem.experts, kExperts), problem.tokens), dim3(32 * warps)}, stream,
                problem);
}

}  // namespace nvfp4
