// The truncation of top-k and top-p sampling. jax_nvfp4/models/_likeliest.py is the specification.
//
// A token's rank is its logit's bits followed by its index, inverted, so no two are equal. A radix select
// finds the rank of the last token that is kept, a byte in each pass.
//
//   who       owns
//   cluster   one row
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

constexpr int kBlocks = 8, kThreads = 512, kBins = 256, kIndexBits = LikeliestProblem::kIndexBits;
constexpr int kPasses = (32 + kIndexBits) / 8;
static_assert(kThreads == 2 * kBins && kThreads == kBlocks * kBins / 4);

struct Shared {
  uint32_t columns[kBins][32];
  alignas(16) uint32_t own[kBins];
  alignas(16) uint32_t of_blocks[2][kBlocks][kBins];  // A block may be one pass ahead of another.
  uint64_t barriers[2];
  uint2 choice;
};

__device__ __forceinline__ uint64_t rank_of(uint32_t bits, int token) {
  return uint64_t{bits >> 31 ? ~bits : bits | 0x80000000} << kIndexBits | (~token & ((1 << kIndexBits) - 1));
}

// Calls f(token, rank, amount) for the thread's tokens from `first` to `last`, with kBatch loads in flight.
template <bool kAligned, class F>
__device__ __forceinline__ void for_tokens(const LikeliestProblem& p, int first, int last, F f) {
  constexpr int kBatch = kAligned ? 10 : 1, kStride = kBlocks * kThreads;
  const int64_t row = int64_t{blockIdx.y} * p.tokens;
  const auto *logits = reinterpret_cast<const uint32_t*>(p.logits) + row, *amounts = p.amounts + row;
  for (; first <= last; first += kBatch * kStride) {
    uint32_t bits[kBatch], amount[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int token = min(first + i * kStride, last);
      bits[i] = load_global<uint32_t, kAligned>(logits + token);
      amount[i] = load_global<uint32_t, kAligned>(amounts + token);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (const int token = first + i * kStride; token <= last) f(token, rank_of(bits[i], token), amount[i]);
    }
  }
}

// Sums and clears the columns, and sends the histogram to every block.
__device__ __forceinline__ void send(Shared& shared, int parity) {
  uint32_t sum = 0;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    uint32_t& entry = shared.columns[threadIdx.x / 2][(threadIdx.x + 2 * i) % 32];
    sum += entry, entry = 0;
  }
  sum += __shfl_xor_sync(kAllLanes, sum, 1);
  if (threadIdx.x % 2 == 0) shared.own[threadIdx.x / 2] = sum;
  __syncthreads();
  const int block = threadIdx.x / (kBins / 4), bin = 4 * threadIdx.x % kBins;
  store_async(map_to_rank(shared_address(&shared.of_blocks[parity][blockIdx.x][bin]), block),
              *reinterpret_cast<const float4*>(shared.own + bin),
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

template <bool kAligned>
__global__ void __launch_bounds__(kThreads, 1) nvfp4_likeliest(const __grid_constant__ LikeliestProblem p) {
  extern __shared__ __align__(16) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int own = blockIdx.x * kThreads + threadIdx.x;
  uint32_t budget = load_anywhere(p.budgets + blockIdx.y);

  if (threadIdx.x < 2) barrier_init(shared_address(&shared.barriers[threadIdx.x]), 1), fence_barrier_init();
  for (int bin = threadIdx.x / 32; bin < kBins; bin += kThreads / 32)
    shared.columns[bin][threadIdx.x % 32] = 0;
  __syncthreads();
  cluster_arrive();
  cluster_wait();

  uint64_t cutoff = 0;                   // The bytes found so far.
  int first = own, last = p.tokens - 1;  // Of the thread's tokens that may still match them.
  for (int pass = 0; pass < kPasses && budget < p.kUnlimited; ++pass) {
    const int shift = 8 * (kPasses - 1 - pass), parity = pass % 2;
    const int from = first, to = last;
    first = p.tokens, last = 0;
    for_tokens<kAligned>(p, from, to, [&](int token, uint64_t rank, uint32_t amount) {
      if (const uint64_t bin = (rank ^ cutoff) >> shift; bin < kBins) {
        atomicAdd(&shared.columns[bin][threadIdx.x % 32], amount);
        first = min(first, token), last = token;
      }
    });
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
  bool* kept = p.kept + int64_t{blockIdx.y} * p.tokens;
  for_tokens<kAligned>(p, own, p.tokens - 1,
                       [&](int token, uint64_t rank, uint32_t) { kept[token] = rank >= cutoff; });
}

}  // namespace

cudaError_t load_likeliest() { return load_listed_kernels(); }

cudaError_t launch_likeliest(const LikeliestProblem& problem, cudaStream_t stream) {
  const bool is_all_aligned = is_aligned(problem.logits, 4) && is_aligned(problem.amounts, 4);
  return launch(is_all_aligned ? preloaded<nvfp4_likeliest<true>>() : preloaded<nvfp4_likeliest<false>>(),
                {dim3(kBlocks, problem.rows), kThreads, sizeof(Shared), kBlocks}, stream, problem);
}

}  // namespace nvfp4
