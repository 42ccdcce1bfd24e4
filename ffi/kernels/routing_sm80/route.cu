// Chooses each token's experts, and sorts the choices by expert. jax_nvfp4/_ops/route.py is the
// specification.
//
//   step     who     owns
//   top-k    warp    one token. Lane l holds the l-th run of its logits, and ends with its l-th choice
//   sort     block   one expert at a time. It places its own choices after those of lower experts
//            warp    an even run of all choices
//
// It is a counting sort with no atomics, so it is stable. Up to kMaxWarps tokens, both steps are one launch:
// every block repeats the top-k, on SMs that would be idle, and a warp's run is its own token's choices.
#include <algorithm>

#include "kernels/common/elements.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/routing_sm80/routing.h"

namespace nvfp4 {
namespace {

constexpr int kMaxWarps = 32, kTopKWarps = 4;
constexpr int kMaxRepeats = 128;  // Of the top-k. More blocks than SMs would wait for each other.
constexpr int kNoExpert = RouteProblem::kMaxExperts;

// Keys compare as the floats do in their total order. 0 is left for a logit that is absent or taken.
__device__ __forceinline__ uint32_t key_of(float value) {
  const uint32_t bits = __float_as_uint(value);
  return max(bits >> 31 ? ~bits : bits | 0x80000000, 1u);
}

__device__ __forceinline__ float value_of(uint32_t key) {
  return __uint_as_float(key >> 31 ? key & 0x7FFFFFFF : ~key);
}

// Returns the lane's choice, or kNoExpert from lane top_k on. Of equal logits, the lower expert wins.
template <int kLaneLogits>
__device__ __forceinline__ int choose(const RouteProblem& p, int token, bool stores) {
  const int lane = threadIdx.x % 32;
  const int first = lane * kLaneLogits;
  float logits[kLaneLogits];
  elements::load_partial(p.logits + int64_t{token} * p.experts + first, p.experts - first, logits);
  uint32_t keys[kLaneLogits], largest_key = 0;
#pragma unroll
  for (int i = 0; i < kLaneLogits; ++i) {
    keys[i] = first + i < p.experts ? key_of(logits[i]) : 0;
    largest_key = max(largest_key, keys[i]);
  }

  // The softmax's sum is taken even where it cancels, so that any NaN logit reaches the weights.
  const float largest = value_of(__reduce_max_sync(kAllLanes, largest_key));
  float total = 0;
#pragma unroll
  for (int i = 0; i < kLaneLogits; ++i) total += stores && keys[i] ? expf(value_of(keys[i]) - largest) : 0;

  int choice = kNoExpert;
  float logit = -INFINITY;
  for (int rank = 0; rank < p.top_k; ++rank) {
    uint32_t key = keys[0];
    int expert = first;
#pragma unroll
    for (int i = 1; i < kLaneLogits; ++i) {
      if (keys[i] > key) key = keys[i], expert = first + i;
    }
    const uint32_t best = __reduce_max_sync(kAllLanes, key);
    const int winner = __reduce_min_sync(kAllLanes, key == best ? expert : kNoExpert);
    if (lane == rank) choice = winner, logit = value_of(best);
#pragma unroll
    for (int i = 0; i < kLaneLogits; ++i) keys[i] = winner == first + i ? 0 : keys[i];
  }
  if (!stores) return choice;

  float weight = expf(logit - largest) / warp_sum(total);
  if (p.normalize) weight /= warp_sum(weight);
  if (const int index = token * p.top_k + lane; lane < p.top_k) {
    store_anywhere(p.weights + index, weight), store_anywhere(p.chosen + index, choice);
  }
  return choice;
}

// Places the choices of one expert. The warp owns `run` of them, and choice(i) is the i-th of all.
template <class Choice>
__device__ __forceinline__ void sort(const RouteProblem& p, int expert, int run, Choice choice) {
  __shared__ int2 warp_counts[kMaxWarps];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int begin = warp * run, end = min(begin + run, p.tokens * p.top_k);
  int lower = 0, equal = 0;
#pragma unroll 4
  for (int i = begin + lane; i < end; i += 32) {
    const int chosen = choice(i);
    lower += chosen < expert, equal += chosen == expert;
  }
  lower = __reduce_add_sync(kAllLanes, lower), equal = __reduce_add_sync(kAllLanes, equal);
  if (lane == 0) warp_counts[warp] = {lower, equal};
  __syncthreads();

  const int2 counts = lane < blockDim.x / 32 ? warp_counts[lane] : int2{};
  const int size = __reduce_add_sync(kAllLanes, counts.y);
  if (threadIdx.x == 0) store_anywhere(p.group_sizes + expert, size);
  int position = __reduce_add_sync(kAllLanes, counts.x + (lane < warp ? counts.y : 0));
  for (int i = begin + lane, last = position + equal; position < last; i += 32) {
    const bool is_own = i < end && choice(i) == expert;
    const uint32_t own = __ballot_sync(kAllLanes, is_own);
    if (const int at = position + __popc(own & ((1u << lane) - 1)); is_own) {
      store_anywhere(p.positions + i, at), store_anywhere(p.gather + at, i / p.top_k);
    }
    position += __popc(own);
  }
}

template <int kLaneLogits>
__global__ void __launch_bounds__(32 * kMaxWarps)
    nvfp4_top_k_and_sort(const __grid_constant__ RouteProblem p) {
  const int choice = choose<kLaneLogits>(p, threadIdx.x / 32, blockIdx.x == 0);
  for (int expert = blockIdx.x; expert < p.experts; expert += gridDim.x) {
    sort(p, expert, p.top_k, [&](int) { return choice; });
    __syncthreads();
  }
}

template <int kLaneLogits>
__global__ void __launch_bounds__(32 * kTopKWarps) nvfp4_top_k(const __grid_constant__ RouteProblem p) {
  const int token = blockIdx.x * kTopKWarps + threadIdx.x / 32;
  if (token < p.tokens) choose<kLaneLogits>(p, token, true);
}

__global__ void __launch_bounds__(32 * kMaxWarps) nvfp4_sort(const __grid_constant__ RouteProblem p) {
  sort(p, blockIdx.x, ceil_div(p.tokens * p.top_k, kMaxWarps),
       [&](int i) { return load_anywhere(p.chosen + i); });
}

template <int kLaneLogits>
cudaError_t launch_for(const RouteProblem& p, cudaStream_t stream) {
  if (p.tokens <= kMaxWarps) {
    return launch_1d(preloaded<nvfp4_top_k_and_sort<kLaneLogits>>(), std::min(p.experts, kMaxRepeats),
                     32 * p.tokens, stream, p);
  }
  const int blocks = ceil_div(p.tokens, kTopKWarps);
  if (auto status = launch_1d(preloaded<nvfp4_top_k<kLaneLogits>>(), blocks, 32 * kTopKWarps, stream, p))
    return status;
  return launch_1d(preloaded<nvfp4_sort>(), p.experts, 32 * kMaxWarps, stream, p);
}

}  // namespace

cudaError_t load_route() { return load_listed_kernels(); }

cudaError_t launch_route(const RouteProblem& p, cudaStream_t stream) {
  return p.experts <= 128   ? launch_for<4>(p, stream)
         : p.experts <= 256 ? launch_for<8>(p, stream)
                            : launch_for<RouteProblem::kMaxExperts / 32>(p, stream);
}

}  // namespace nvfp4
