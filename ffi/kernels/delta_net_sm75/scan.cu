// The gated delta rule over a prompt, with the state S in registers from the first token to the last.
//
// The columns of S never meet, so they are spread over the whole GPU, and a token costs four operations for
// each element and no barrier. Tokens come through shared memory in chunks, and the next is loaded meanwhile.
//
//   who               owns
//   block             32 columns of one value head of one sequence
//   8 lanes           2 columns
//   lane l of the 8   their rows 32 i + 4 l ... 32 i + 4 l + 3, so that the 8 read q and k from all banks
#include "kernels/common/launch.cuh"
#include "kernels/delta_net_sm75/delta_net.h"
#include "kernels/delta_net_sm75/lanes.cuh"

namespace nvfp4 {
namespace {

constexpr int kThreads = 128, kLanes = 8, kColumns = 2, kRuns = kDeltaDim / (4 * kLanes);
constexpr int kBlockColumns = kThreads / kLanes * kColumns, kBlocksPerHead = kDeltaDim / kBlockColumns;
constexpr int kChunk = kThreads / kLanes;  // Each 8 lanes load one token.

struct __align__(16) Token {
  float q[kDeltaDim], k[kDeltaDim], v[kBlockColumns], decay, beta;
};

// One lane's part of a token, on its way to shared memory. With all zeros it leaves the state as it is.
struct TokenPart {
  float q[kRuns][4], k[kRuns][4], v[4], log_decay, beta;

  __device__ __forceinline__ void store(Token& token, int lane) const {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      store_run<true>(token.q + 4 * (kLanes * i + lane), q[i]);
      store_run<true>(token.k + 4 * (kLanes * i + lane), k[i]);
    }
    store_run<true>(token.v + 4 * lane, v);
    if (lane == 0) token.decay = expf(log_decay), token.beta = beta;
  }
};

using State = float[kRuns][4][kColumns];

// Sets `sums` to the lanes' columns of S^T x.
__device__ __forceinline__ void read_state(const State& state, const float (&x)[kRuns][4],
                                           float (&sums)[kColumns]) {
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    float halves[2] = {};  // Two short chains of dependent additions, and not one long.
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i) halves[i % 2] += state[i / 4][i % 4][c] * x[i / 4][i % 4];
    sums[c] = sum_over_lanes<kLanes>(halves[0] + halves[1]);
  }
}

__device__ __forceinline__ void advance(State& state, const Token& token, int lane, int column,
                                        float (&output)[kColumns]) {
  float q[kRuns][4], k[kRuns][4], recalled[kColumns];
#pragma unroll
  for (int i = 0; i < kRuns; ++i) {
    load_run<true>(token.q + 4 * (kLanes * i + lane), q[i]);
    load_run<true>(token.k + 4 * (kLanes * i + lane), k[i]);
  }
  read_state(state, k, recalled);
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    const float update = token.beta * (token.v[column + c] - token.decay * recalled[c]);
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i) {
      float& element = state[i / 4][i % 4][c];
      element = fmaf(k[i / 4][i % 4], update, token.decay * element);
    }
  }
  read_state(state, q, output);
}

template <bool kAligned>
__global__ void __launch_bounds__(kThreads) delta_scan(const __grid_constant__ DeltaScanProblem p) {
  __shared__ Token tokens[kChunk];
  const int heads = p.state.value_heads, head = blockIdx.x / kBlocksPerHead % heads;
  const int64_t sequence = blockIdx.x / kBlocksPerHead / heads;
  const int group = threadIdx.x / kLanes, lane = threadIdx.x % kLanes;
  const int first_column = blockIdx.x % kBlocksPerHead * kBlockColumns, column = kColumns * group;

  const auto load_token = [&](int t) {
    TokenPart part = {};
    if (t >= p.length) return part;
    const int64_t token = sequence * p.length + t, at = token * heads + head;
    const int64_t key = (token * p.state.key_heads + p.state.key_head_of(head)) * kDeltaDim;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      load_run<kAligned>(p.q + key + 4 * (kLanes * i + lane), part.q[i]);
      load_run<kAligned>(p.k + key + 4 * (kLanes * i + lane), part.k[i]);
    }
    load_run<kAligned>(p.v + at * kDeltaDim + first_column + 4 * lane, part.v);
    part.log_decay = load_global<float, kAligned>(p.log_decay + at);
    part.beta = load_global<float, kAligned>(p.beta + at);
    return part;
  };
  const auto row_of = [&](int i) {
    const int row = 4 * (kLanes * (i / 4) + lane) + i % 4;
    return p.state.values + ((sequence * heads + head) * kDeltaDim + row) * kDeltaDim + first_column + column;
  };

  State state;
#pragma unroll
  for (int i = 0; i < 4 * kRuns; ++i) load_run<kAligned>(row_of(i), state[i / 4][i % 4]);
  TokenPart next = load_token(group);
  float* y = p.y + (sequence * p.length * heads + head) * kDeltaDim + first_column + column;
  for (int first = 0; first < p.length; first += kChunk) {
    __syncthreads();
    next.store(tokens[group], lane);
    __syncthreads();
    next = load_token(first + kChunk + group);
#pragma unroll(kAligned ? 4 : 1)
    for (int t = 0; t < kChunk; ++t, y += heads * kDeltaDim) {
      float output[kColumns];
      advance(state, tokens[t], lane, column, output);
      if (lane == 0 && first + t < p.length) store_run<kAligned>(y, output);
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * kRuns; ++i) store_run<kAligned>(row_of(i), state[i / 4][i % 4]);
}

}  // namespace

cudaError_t launch_delta_scan(const DeltaScanProblem& p, cudaStream_t stream) {
  const bool aligned = all_aligned(p.state.values, p.q, p.k, p.v, p.log_decay, p.beta, p.y);
  const auto kernel = aligned ? preloaded<delta_scan<true>>() : preloaded<delta_scan<false>>();
  return launch_1d(kernel, int64_t{p.state.batch} * p.state.value_heads * kBlocksPerHead, kThreads, stream,
                   p);
}

cudaError_t load_delta_scan() { return load_listed_kernels(); }

}  // namespace nvfp4
