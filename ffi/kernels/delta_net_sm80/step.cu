// A decode step of Gated DeltaNet: the gates, the convolution, the recurrence and the gated norm.
//
//   who               owns
//   block             one value head of one sequence, whose state S stays in registers
//   warp w            the rows 8 w ... 8 w + 7 of S, and lane l their columns 4 l ... 4 l + 3
//   threads 0 to 383  one channel each of q, k and v, in the convolution
//   threads 0 to 127  one column each of the update u and of the output
//
// The step is bound by latency, so it has one round of sums over S and not two: the output is read from the
// old state, as a S^T q + (k . q) u, and q and k get their unit length after those sums.
//
// Several blocks read one key head's past inputs while one of them appends to these. That is no race, since
// the ring has one slot more than the past needs.
#include "kernels/common/launch.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/delta_net_sm80/delta_net.h"
#include "kernels/delta_net_sm80/lanes.cuh"

namespace nvfp4 {
namespace {

constexpr int kWarps = 16, kThreads = 32 * kWarps, kRows = kDeltaDim / kWarps;
constexpr float kL2Epsilon = 1e-6f;
enum Part { kQuery, kKey, kValue, kParts };

__device__ __forceinline__ void prefetch(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}
__device__ __forceinline__ float sigmoid(float x) { return 1 / (1 + expf(-x)); }
__device__ __forceinline__ float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

template <class T, bool kAligned>
struct Head {
  const DeltaStepProblem& p;
  const int64_t sequence = blockIdx.x / p.state.value_heads;
  const int head = blockIdx.x % p.state.value_heads, channels = p.state.channels();
  const int64_t projected = sequence * (channels + p.state.value_heads * kDeltaDim);
  const bool is_token = p.is_token[sequence];
  const uint32_t position = load_global<uint32_t, kAligned>(p.positions + sequence);

  static __device__ __forceinline__ float read(const void* array, int64_t at) {
    return float(load_global<T, kAligned>(static_cast<const T*>(array) + at));
  }

  // Has L2 fetch what `project_gates` will read, which takes no registers.
  __device__ __forceinline__ void prefetch_gates() const {
    const T* row =
        static_cast<const T*>(threadIdx.x % 2 ? p.a_weight : p.b_weight) + int64_t{head} * p.hidden;
    const int k = threadIdx.x / 2 * (128 / sizeof(T));
    if (k < p.hidden) prefetch(row + k);
  }

  // This thread's share of x's products with the head's rows of the two gates' weights.
  __device__ __forceinline__ float2 project_gates() const {
    float2 sums = {};
#pragma unroll 1
    for (int k = 8 * threadIdx.x; k < p.hidden; k += 8 * kThreads) {
      float x[8], a[8], b[8];
      load_run<kAligned>(static_cast<const T*>(p.x) + sequence * p.hidden + k, x);
      load_run<kAligned>(static_cast<const T*>(p.a_weight) + int64_t{head} * p.hidden + k, a);
      load_run<kAligned>(static_cast<const T*>(p.b_weight) + int64_t{head} * p.hidden + k, b);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums.x += x[i] * a[i], sums.y += x[i] * b[i];
    }
    return sums;
  }

  // Convolves one channel, applies SiLU, and appends the token to the ring.
  __device__ __forceinline__ float convolve(int part, int index) const {
    const int key_head = p.state.key_head_of(head);
    const int channel = (part * p.state.key_heads + (part == kValue ? head : key_head)) * kDeltaDim + index;
    const int newest = position % p.taps;
    T* ring = static_cast<T*>(p.inputs) + sequence * p.taps * channels + channel;
    const float input = read(p.projected, projected + channel);
    float sum = 0;
#pragma unroll 4
    for (int tap = 0; tap < p.taps; ++tap) {
      const int slot = newest + 1 + tap - (newest + 1 + tap < p.taps ? 0 : p.taps);
      const float value = slot == newest ? (is_token ? input : 0) : read(ring, int64_t{slot} * channels);
      sum += value * read(p.conv_weight, int64_t{channel} * p.taps + tap);
    }
    const bool is_first_reader = part == kValue || head == 0 || p.state.key_head_of(head - 1) != key_head;
    if (is_token && is_first_reader) store_global<kAligned>(ring + int64_t{newest} * channels, T(input));
    return sum * sigmoid(sum);
  }
};

template <class T, bool kAligned>
__global__ void __launch_bounds__(kThreads, kAligned ? 2 : 1)
    delta_step(const __grid_constant__ DeltaStepProblem p) {
  __shared__ __align__(16) float qkv[kParts][kDeltaDim], sums[kWarps][2][kDeltaDim], updates[kDeltaDim];
  __shared__ float2 gate_sums[kWarps];
  __shared__ float squares[kDeltaDim / 32], shared_decay;
  const Head<T, kAligned> h{p};
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, column = threadIdx.x;

  float* const rows =
      p.state.values + (int64_t{blockIdx.x} * kDeltaDim + kRows * warp) * kDeltaDim + 4 * lane;
  // The state waits in L2 until the gates have given their registers back, so that two blocks fit on an SM.
  prefetch(p.state.values + int64_t{blockIdx.x} * kDeltaDim * kDeltaDim + 32 * threadIdx.x);
  h.prefetch_gates();
  // Loaded now, so that their latency passes with the state's.
  const float gate = h.read(p.projected, h.projected + h.channels + h.head * kDeltaDim + column % kDeltaDim);
  const float gain = h.read(p.norm_gain, column % kDeltaDim);
  const float a_log = load_global<float, kAligned>(p.a_log + h.head);
  const float dt_bias = load_global<float, kAligned>(p.dt_bias + h.head);

  if (const int part = column / kDeltaDim; part < kParts) {
    qkv[part][column % kDeltaDim] = h.convolve(part, column % kDeltaDim);
  }
  const float2 share = h.project_gates();
  float state[kRows][4];
#pragma unroll
  for (int i = 0; i < kRows; ++i) load_run<kAligned>(rows + i * kDeltaDim, state[i]);
  const float2 of_warp = {warp_sum(share.x), warp_sum(share.y)};
  if (lane == 0) gate_sums[warp] = of_warp;
  __syncthreads();

#pragma unroll
  for (int part : {kQuery, kKey}) {
    float sum[4] = {};
#pragma unroll
    for (int i = 0; i < 4 * kRows; ++i) sum[i % 4] += state[i / 4][i % 4] * qkv[part][kRows * warp + i / 4];
    store_run<true>(&sums[warp][part][4 * lane], sum);
  }
  __syncthreads();

  float output = 0;
  if (column < kDeltaDim) {
    float qq = 0, kk = 0, qk = 0, state_q = 0, state_k = 0, a = 0, b = 0;
#pragma unroll
    for (int i = lane; i < kDeltaDim; i += 32) {
      const float q = qkv[kQuery][i], k = qkv[kKey][i];
      qq += q * q, kk += k * k, qk += q * k;
    }
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      state_q += sums[w][kQuery][column], state_k += sums[w][kKey][column];
      a += gate_sums[w].x, b += gate_sums[w].y;
    }
    const float q_scale = rsqrtf((warp_sum(qq) + kL2Epsilon) * kDeltaDim);
    const float k_scale = rsqrtf(warp_sum(kk) + kL2Epsilon);
    const float decay = h.is_token ? expf(-expf(a_log) * softplus(a + dt_bias)) : 1;
    const float beta = h.is_token ? sigmoid(b) : 0;
    const float update = k_scale * beta * (qkv[kValue][column] - decay * k_scale * state_k);
    output = q_scale * (decay * state_q + warp_sum(qk) * update);
    updates[column] = update;
    const float square = warp_sum(output * output);
    if (lane == 0) squares[warp] = square;
    if (column == 0) shared_decay = decay;
  }
  __syncthreads();

  if (column < kDeltaDim) {
    const float mean = (squares[0] + squares[1] + squares[2] + squares[3]) / kDeltaDim;
    const float y = output * (rsqrtf(mean + p.norm_epsilon) * gain) * (gate * sigmoid(gate));
    store_global<kAligned>(static_cast<T*>(p.y) + int64_t{blockIdx.x} * kDeltaDim + column, T(y));
  }
  float update[4];
  load_run<true>(updates + 4 * lane, update);
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      state[i][j] = shared_decay * state[i][j] + qkv[kKey][kRows * warp + i] * update[j];
    }
    store_run<kAligned>(rows + i * kDeltaDim, state[i]);
  }
}

}  // namespace

cudaError_t launch_delta_step(const DeltaStepProblem& p, cudaStream_t stream) {
  const bool aligned = all_aligned(p.state.values, p.x, p.projected, p.positions, p.a_weight, p.b_weight,
                                   p.conv_weight, p.a_log, p.dt_bias, p.norm_gain, p.inputs, p.y);
  return with_type(p.type, [&](auto element) {
    using T = decltype(element);
    const auto kernel = aligned ? preloaded<delta_step<T, true>>() : preloaded<delta_step<T, false>>();
    return launch_1d(kernel, int64_t{p.state.batch} * p.state.value_heads, kThreads, stream, p);
  });
}

cudaError_t load_delta_step() { return load_listed_kernels(); }

}  // namespace nvfp4
