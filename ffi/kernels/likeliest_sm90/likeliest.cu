// The truncation of top-k and top-p sampling. jax_nvfp4/models/_likeliest.py is the specification.
//
// A token's rank is its logit's bits followed by its index, inverted, so no two are equal. A radix select
// finds the rank of the last token that is kept, a byte in each pass.
//
//   who       owns
//   cluster   one row, of which each block's share stays in its L1 between the passes
//   block     a histogram of its tokens' amounts by that byte, which it sends to all eight blocks
//   lane      one column of the histogram, because logits fall into so few bins that atomics would collide
//
// The amounts are integers, so the order of the atomics does not matter.
#include "kernels/common/elements.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/likeliest_sm90/likeliest.h"
#include "kernels/ptx/cluster_sm90.cuh"
#include "kernels/ptx/sm80.cuh"

namespace nvfp4 {
namespace {

constexpr int kBlocks = 8, kThreads = 1024, kBins = 256, kIndexBits = LikeliestProblem::kIndexBits;
constexpr int kPasses = (32 + kIndexBits) / 8;
static_assert(kThreads == 4 * kBins && kThreads == kBlocks * kBins / 2);

struct Shared {
  uint32_t columns[kBins][32];
  alignas(16) uint32_t own[kBins];
  alignas(16) uint32_t of_blocks[2][kBlocks][kBins];  // A block may be one pass ahead of another.
  uint64_t barriers[2];
  uint2 choice;
};

__device__ __forceinline__ uint64_t rank_of(const float* logits, int token) {
  const uint32_t bits = __float_as_uint(load_anywhere(logits + token));
  return uint64_t{bits >> 31 ? ~bits : bits | 0x80000000} << kIndexBits | (~token & ((1 << kIndexBits) - 1));
}

// Sums and clears the columns, and sends the histogram to every block.
__device__ __forceinline__ void send(Shared& shared, int parity) {
  uint32_t sum = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    uint32_t& entry = shared.columns[threadIdx.x / 4][(threadIdx.x + 4 * i) % 32];
    sum += entry, entry = 0;
  }
  sum += __shfl_xor_sync(kAllLanes, sum, 1);
  sum += __shfl_xor_sync(kAllLanes, sum, 2);
  if (threadIdx.x % 4 == 0) shared.own[threadIdx.x / 4] = sum;
  __syncthreads();
  const int block = threadIdx.x / (kBins / 2), bin = 2 * threadIdx.x % kBins;
  store_async(map_to_rank(shared_address(&shared.of_blocks[parity][blockIdx.x][bin]), block),
              *reinterpret_cast<const float2*>(shared.own + bin),
              map_to_rank(shared_address(&shared.barriers[parity]), block));
}

// One warp finds the bin in which `budget` runs out, from the highest down, and what is left of the budget
// there. If it never runs out, the bin is kBins.
__device__ __forceinline__ void choose_bin(Shared& shared, int parity, uint32_t budget) {
  constexpr int kRun = kBins / 32;
  const int lane = threadIdx.x, first = (31 - lane) * kRun;
  uint32_t bins[kRun] = {}, run = 0;
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) bins[i] += shared.of_blocks[parity][block][first + i];
  }
#pragma unroll
  for (uint32_t bin : bins) run += bin;
  uint32_t through = run;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const uint32_t higher = __shfl_up_sync(kAllLanes, through, distance);
    if (lane >= distance) through += higher;
  }

  const uint32_t reached = __ballot_sync(kAllLanes, through >= budget);
  if (lane != (reached ? __ffs(reached) - 1 : 0)) return;
  uint2 choice = {kBins, 0};
  uint32_t above = through;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (above >= budget) choice = {uint32_t(first + i), budget - (above - bins[i])};
    above -= bins[i];
  }
  shared.choice = choice;
}

__global__ void __launch_bounds__(kThreads) nvfp4_likeliest(const __grid_constant__ LikeliestProblem p) {
  extern __shared__ __align__(16) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int64_t row = int64_t{blockIdx.y} * p.tokens;
  const int first = blockIdx.x * kThreads + threadIdx.x;
  uint32_t budget = load_anywhere(p.budgets + blockIdx.y);

  if (threadIdx.x < 2) barrier_init(shared_address(&shared.barriers[threadIdx.x]), 1), fence_barrier_init();
  for (int bin = threadIdx.x / 32; bin < kBins; bin += kThreads / 32)
    shared.columns[bin][threadIdx.x % 32] = 0;
  __syncthreads();
  cluster_arrive();
  cluster_wait();

  uint64_t cutoff = 0;  // The bytes found so far.
  for (int pass = 0; pass < kPasses; ++pass) {
    const int shift = 8 * (kPasses - 1 - pass), parity = pass % 2;
#pragma unroll 4
    for (int token = first; token < p.tokens; token += kBlocks * kThreads) {
      const uint64_t bin = (rank_of(p.logits + row, token) ^ cutoff) >> shift;
      const uint32_t amount = load_anywhere(p.amounts + row + token);
      if (bin < kBins) atomicAdd(&shared.columns[bin][threadIdx.x % 32], amount);
    }
    __syncthreads();
    send(shared, parity);
    if (threadIdx.x < 32) {
      const uint32_t barrier = shared_address(&shared.barriers[parity]);
      if (threadIdx.x == 0) barrier_expect(barrier, sizeof(shared.of_blocks[0]));
      barrier_wait<Scope::kCluster>(barrier, pass / 2 % 2);
      choose_bin(shared, parity, budget);
    }
    __syncthreads();
    if (shared.choice.x == kBins) break;
    cutoff |= uint64_t{shared.choice.x} << shift, budget = shared.choice.y;
  }
#pragma unroll 4
  for (int token = first; token < p.tokens; token += kBlocks * kThreads)
    p.kept[row + token] = rank_of(p.logits + row, token) >= cutoff;
}

}  // namespace

cudaError_t load_likeliest() { return load_listed_kernels(); }

cudaError_t launch_likeliest(const LikeliestProblem& problem, cudaStream_t stream) {
  return launch(preloaded<nvfp4_likeliest>(),
                {dim3(kBlocks, problem.rows), kThreads, sizeof(Shared), kBlocks}, stream, problem);
}

}  // namespace nvfp4
