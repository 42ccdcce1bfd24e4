// The part of the chunked delta rule that does not depend on the state, for all chunks at once.
//
//   who                 owns
//   block, one warp     one chunk of one key head, and its K K^T and Q K^T
//   half of the warp    every other value head of that key head
//   lane j of the half  column j of the head's matrices
//
// D_tm D_mj = D_tj, so (I + A)^-1 is D times the inverse with no decay, which forward substitution gives.
// A row never reads a later token, which may be NaN.
#include "kernels/common/launch.cuh"
#include "kernels/delta_net_sm80/chunk.cuh"

namespace nvfp4 {
namespace {

enum Product { kKeys, kQueries, kProducts };
using Products = float[kProducts][kDeltaChunk][kDeltaChunk];

// `at` is the offset of the chunk's first key, and `count` the number of its tokens.
template <bool kAligned>
__device__ __forceinline__ void multiply_by_keys(const DeltaScanProblem& p, int64_t at, int count,
                                                 Products& products) {
  const int g = threadIdx.x / 4, t = threadIdx.x % 4;
  float sums[kProducts][2][4] = {};
#pragma unroll(kAligned ? 8 : 1)
  for (int first = 0; first < kDeltaDim; first += 16) {
    float x[kProducts][2][4] = {};  // Of the tokens g and g + 8.
#pragma unroll
    for (int i = 0; i < 2 * kProducts; ++i) {
      const int token = i % 2 * 8 + g;
      const float* from = (i / 2 == kKeys ? p.k : p.q) + at + token * p.state.key_heads * kDeltaDim;
      if (token < count) load_run<kAligned>(from + first + 4 * t, x[i / 2][i % 2]);
      round_to_tf32(x[i / 2][i % 2], x[i / 2][i % 2]);
    }
#pragma unroll
    for (int i = 0; i < 4 * kProducts; ++i) {
      const int e = i / 4 * 2, product = i / 2 % 2, half = i % 2;
      const float a[4] = {x[product][0][e], x[product][0][e + 1], x[product][1][e], x[product][1][e + 1]};
      mma_tf32(sums[product][half], a, x[kKeys][half][e], x[kKeys][half][e + 1]);
    }
  }
#pragma unroll
  for (int i = 0; i < 8 * kProducts; ++i) {
    products[i / 8][i / 2 % 2 * 8 + g][i / 4 % 2 * 8 + 2 * t + i % 2] = sums[i / 8][i / 4 % 2][i % 4];
  }
  __syncwarp();
}

template <bool kAligned>
__global__ void __launch_bounds__(32) delta_summarize(const __grid_constant__ DeltaScanProblem p) {
  __shared__ __align__(16) Products products;
  const int key_heads = p.state.key_heads, group = p.state.value_heads / key_heads;
  const int key_head = blockIdx.x % key_heads, chunk = blockIdx.x / key_heads;  // Of all sequences.
  const int start = chunk % p.chunks() * kDeltaChunk, count = p.length - start, j = threadIdx.x % kDeltaChunk;
  const int64_t token = int64_t{chunk / p.chunks()} * p.length + start;
  multiply_by_keys<kAligned>(p, (token * key_heads + key_head) * kDeltaDim, count, products);

  for (int first = 0; first < group; first += 2) {
    // With an odd number of heads, both halves store the same for the last.
    const int head = key_head * group + min(first + int(threadIdx.x) / kDeltaChunk, group - 1);
    const int64_t at = (token + j) * p.state.value_heads + head;
    const float decay = j < count ? expf(load_global<float, kAligned>(p.log_decay + at)) : 1;
    const float beta = j < count ? load_global<float, kAligned>(p.beta + at) : 0;
    ChunkSummary& summary =
        reinterpret_cast<ChunkSummary*>(p.summaries)[int64_t{chunk} * p.state.value_heads + head];

    float inverse[kDeltaChunk], from_start = 1, between = 1;
#pragma unroll
    for (int i = 0; i < kDeltaChunk; ++i) {
      float recalled = 0;
#pragma unroll
      for (int m = 0; m < i; ++m) recalled += products[kKeys][i][m] * inverse[m];
      inverse[i] = (i == j) - __shfl_sync(~0u, beta, i, kDeltaChunk) * recalled;
      const float decay_i = __shfl_sync(~0u, decay, i, kDeltaChunk);
      (i > j ? between : from_start) *= decay_i;
      if (j / 8 > i / 8) continue;
      const auto store = [&](ChunkSummary::Triangle& to, float value) {
        store_global<kAligned>(&to.blocks[i / 8 + j / 8][i % 8][j % 8], i < j ? 0 : round_to_tf32(value));
      };
      store(summary.solve, between * inverse[i] * beta);
      store(summary.scores, between * products[kQueries][i][j]);
    }
    store_global<kAligned>(summary.from_start + j, from_start);
    store_global<kAligned>(summary.to_end + j, between);
  }
}

}  // namespace

cudaError_t launch_delta_summaries(const DeltaScanProblem& p, bool aligned, cudaStream_t stream) {
  const auto kernel = aligned ? preloaded<delta_summarize<true>>() : preloaded<delta_summarize<false>>();
  return launch_1d(kernel, int64_t{p.state.batch} * p.chunks() * p.state.key_heads, 32, stream, p);
}

cudaError_t load_delta_summaries() { return load_listed_kernels(); }

}  // namespace nvfp4
