// The gated delta rule over a prompt, 16 tokens at a time on TF32 tensor cores.
//
// The columns of the state S never meet, so warps share only their inputs. S^T stays in float32 accumulators
// from the first chunk to the last. Every product is computed transposed, which makes each result the A
// operand of the next. A chunk comes through shared memory, and the next is loaded meanwhile.
//
//   who            owns
//   block          64 columns of S, v and y, of one value head of one sequence
//   warp           16 of them
//   lane 4 g + t   the columns 2 g and 2 g + 1: in S the rows 32 i + 8 t ... 32 i + 8 t + 7, and in v and y
//                  the tokens 8 h + 2 t and 8 h + 2 t + 1
//
// Column n of the accumulator tile 4 i + j is row 32 i + 4 n + j of S. Keys are then read four at a time,
// with no bank conflicts, both when they multiply S and when they update it.
#include "kernels/common/launch.cuh"
#include "kernels/delta_net_sm80/chunk.cuh"

namespace nvfp4 {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps, kBlocksPerHead = kDeltaDim / (16 * kWarps);
constexpr int kTiles = kDeltaDim / 8, kPitch = kDeltaDim + 4;

using Tokens = float[2][4];  // Accumulators: 16 columns by the chunk's two halves.

struct __align__(16) Stage {
  float q[kDeltaChunk][kPitch], k[kDeltaChunk][kPitch];
  ChunkSummary summary;
};

// A thread's part of a chunk, on its way from global memory.
struct Loaded {
  float q[kDeltaChunk / kWarps][4], k[kDeltaChunk / kWarps][4], summary[4];
  float v[4][2];
};

template <bool kAligned>
class Scan {
 public:
  __device__ explicit Scan(const DeltaScanProblem& p) : p_(p) {}

  __device__ __forceinline__ void run(Stage (&stages)[2]) {
    Loaded next = kAligned ? load(0) : Loaded{};
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      float pair[2];
      load_run<kAligned>(state_at(i / 2, i % 2), pair);
      if (!kAligned) __syncwarp();  // Limits the bytes in flight, each of which takes a register.
      state_[i / 2][i % 2] = pair[0], state_[i / 2][i % 2 + 2] = pair[1];
    }
#pragma unroll 1
    for (int chunk = 0; chunk < p_.chunks(); ++chunk) {
      if (!kAligned) next = load(chunk);  // Its loads take too many registers to be issued early.
      Tokens v;
      keep(next, stages[chunk % 2], v);
      if (kAligned) next = load(chunk + 1);
      __syncthreads();  // It also keeps the compiler from delaying those loads.
      advance(stages[chunk % 2], v, chunk);
    }
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const float pair[2] = {state_[i / 2][i % 2], state_[i / 2][i % 2 + 2]};
      store_run<kAligned>(state_at(i / 2, i % 2), pair);
    }
  }

 private:
  __device__ __forceinline__ float* state_at(int tile, int e) const {
    float* first =
        p_.state.values + ((sequence_ * heads_ + head_) * kDeltaDim + 8 * t_) * kDeltaDim + column_;
    return first + (tile / 4 * 32 + 4 * e + tile % 4) * kDeltaDim;
  }

  // This lane's tokens i = 0 ... 3 within a chunk, and where their v and y are.
  __device__ __forceinline__ int token_of(int i) const { return i / 2 * 8 + 2 * t_ + i % 2; }
  __device__ __forceinline__ int64_t value_at(int chunk, int i) const {
    return first_value_ + int64_t{chunk * kDeltaChunk + i / 2 * 8 + i % 2} * (heads_ * kDeltaDim);
  }

  // Tokens past the end are zeros.
  __device__ __forceinline__ Loaded load(int chunk) const {
    Loaded to = {};
    const int first = chunk * kDeltaChunk;
#pragma unroll
    for (int i = 0; i < kDeltaChunk / kWarps; ++i) {
      const int token = first + kWarps * i + warp_;
      const int64_t at = first_key_ + int64_t{first + kWarps * i} * (key_heads_ * kDeltaDim);
      if (token < p_.length) load_run<kAligned>(p_.q + at, to.q[i]), load_run<kAligned>(p_.k + at, to.k[i]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + token_of(i) < p_.length) load_run<kAligned>(p_.v + value_at(chunk, i), to.v[i]);
    }
    const int64_t summary = ((sequence_ * p_.chunks() + chunk) * heads_ + head_) * kDeltaSummaryFloats;
    if (first < p_.length && 4 * threadIdx.x < kDeltaSummaryFloats) {
      load_run<kAligned>(p_.summaries + summary + 4 * threadIdx.x, to.summary);
    }
    return to;
  }

  __device__ __forceinline__ void keep(Loaded& loaded, Stage& stage, Tokens& v) const {
#pragma unroll
    for (int i = 0; i < kDeltaChunk / kWarps; ++i) {
      round_to_tf32(loaded.q[i], loaded.q[i]), round_to_tf32(loaded.k[i], loaded.k[i]);
      store_run<true>(&stage.q[kWarps * i + warp_][4 * lane_], loaded.q[i]);
      store_run<true>(&stage.k[kWarps * i + warp_][4 * lane_], loaded.k[i]);
    }
    if (4 * threadIdx.x < kDeltaSummaryFloats) {
      store_run<true>(reinterpret_cast<float*>(&stage.summary) + 4 * threadIdx.x, loaded.summary);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) v[i / 2][i % 2] = loaded.v[i][0], v[i / 2][i % 2 + 2] = loaded.v[i][1];
  }

  // Adds K S to `recalled`, and Q S to `y`.
  __device__ __forceinline__ void read_state(const Stage& stage, Tokens& recalled, Tokens& y) const {
#pragma unroll
    for (int i = 0; i < kTiles / 4; ++i) {
      float k[2][2][4], q[2][2][4];
#pragma unroll
      for (int run = 0; run < 4; ++run) {
        const int h = run / 2, e = run % 2;
        load_run<true>(&stage.k[8 * h + g_][32 * i + 8 * t_ + 4 * e], k[h][e]);
        load_run<true>(&stage.q[8 * h + g_][32 * i + 8 * t_ + 4 * e], q[h][e]);
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float a[4];
        round_to_tf32(state_[4 * i + j], a);
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          mma_tf32(recalled[h], a, k[h][0][j], k[h][1][j]);
          mma_tf32(y[h], a, q[h][0][j], q[h][1][j]);
        }
      }
    }
  }

  // Adds `triangle` times x to `sums`. It gives later tokens the weight 0, and 0 x NaN is NaN. So a token
  // that is not finite is left out, and `spoiled` becomes the first of these.
  __device__ __forceinline__ void add_product(const ChunkSummary::Triangle& triangle, const Tokens& x,
                                              Tokens& sums, int& spoiled) const {
    Tokens a;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float value = x[i / 4][i % 4];
      a[i / 4][i % 4] = isfinite(value) ? round_to_tf32(value) : 0;
      if (!isfinite(value)) spoiled = min(spoiled, token_of(i / 4 * 2 + i % 2));
    }
#pragma unroll
    for (int block = 0; block < 3; ++block) {
      float b[2];
      load_run<true>(&triangle.blocks[block][g_][2 * t_], b);
      mma_tf32(sums[block > 0], a[block / 2], b[0], b[1]);
    }
  }

  // S <- decay S + K^T updates
  __device__ __forceinline__ void write_state(const Stage& stage, float decay, const Tokens& updates) {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) state_[i / 4][i % 4] *= decay;
#pragma unroll
    for (int run = 0; run < 2 * kTiles / 4; ++run) {
      const int h = run / 4, i = run % 4;
      float k[2][4];
      load_run<true>(&stage.k[8 * h + 2 * t_][32 * i + 4 * g_], k[0]);
      load_run<true>(&stage.k[8 * h + 2 * t_ + 1][32 * i + 4 * g_], k[1]);
#pragma unroll
      for (int j = 0; j < 4; ++j) mma_tf32(state_[4 * i + j], updates[h], k[0][j], k[1][j]);
    }
  }

  __device__ __forceinline__ void advance(const Stage& stage, Tokens& v, int chunk) {
    const ChunkSummary& summary = stage.summary;
    Tokens recalled = {}, y = {}, updates = {};
    read_state(stage, recalled, y);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float decay = summary.from_start[token_of(i / 4 * 2 + i % 2)];
      v[i / 4][i % 4] -= decay * recalled[i / 4][i % 4], y[i / 4][i % 4] *= decay;
    }
    int spoiled = kDeltaChunk;
    add_product(summary.solve, v, updates, spoiled);
    add_product(summary.scores, updates, y, spoiled);
    spoiled = __reduce_min_sync(~0u, spoiled);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float& update = updates[i / 4][i % 4];
      update = round_to_tf32(update * summary.to_end[token_of(i / 4 * 2 + i % 2)]);
    }
    write_state(stage, spoiled < kDeltaChunk ? NAN : summary.from_start[kDeltaChunk - 1], updates);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = chunk * kDeltaChunk + token_of(i);
      const bool is_spoiled = token_of(i) >= spoiled;
      const float pair[2] = {is_spoiled ? NAN : y[i / 2][i % 2], is_spoiled ? NAN : y[i / 2][i % 2 + 2]};
      if (token < p_.length) store_run<kAligned>(p_.y + value_at(chunk, i), pair);
    }
  }

  const DeltaScanProblem& p_;
  const int heads_ = p_.state.value_heads, head_ = blockIdx.x / kBlocksPerHead % heads_;
  const int key_heads_ = p_.state.key_heads, key_head_ = p_.state.key_head_of(head_);
  const int64_t sequence_ = blockIdx.x / kBlocksPerHead / heads_;
  const int warp_ = threadIdx.x / 32, lane_ = threadIdx.x % 32, g_ = lane_ / 4, t_ = lane_ % 4;
  const int column_ = (blockIdx.x % kBlocksPerHead * kWarps + warp_) * 16 + 2 * g_;
  const int64_t first_key_ =
      ((sequence_ * p_.length + warp_) * key_heads_ + key_head_) * kDeltaDim + 4 * lane_;
  const int64_t first_value_ = ((sequence_ * p_.length + 2 * t_) * heads_ + head_) * kDeltaDim + column_;
  float state_[kTiles][4];
};

template <bool kAligned>
__global__ void __launch_bounds__(kThreads) delta_scan(const __grid_constant__ DeltaScanProblem p) {
  __shared__ Stage stages[2];
  Scan<kAligned>(p).run(stages);
}

}  // namespace

cudaError_t launch_delta_scan(const DeltaScanProblem& p, cudaStream_t stream) {
  const bool aligned = all_aligned(p.state.values, p.q, p.k, p.v, p.log_decay, p.beta, p.y, p.summaries);
  if (auto status = launch_delta_summaries(p, aligned, stream)) return status;
  const auto kernel = aligned ? preloaded<delta_scan<true>>() : preloaded<delta_scan<false>>();
  return launch_1d(kernel, int64_t{p.state.batch} * p.state.value_heads * kBlocksPerHead, kThreads, stream,
                   p);
}

cudaError_t load_delta_scan() { return load_listed_kernels(); }

}  // namespace nvfp4
