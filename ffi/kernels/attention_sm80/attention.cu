// Attention for one new token of each sequence, against a cache, on tensor cores from SM80 on.
//
// | Who       | Takes                                                                                     |
// |-----------|-------------------------------------------------------------------------------------------|
// | a block   | one sequence, one KV head, up to 8 of its query heads, and one of `splits` shares of keys |
// | a warp    | tiles of 16 keys, in turn with all warps of all splits, so the work follows the length    |
// | two warps | one tile's halves of a head of more than 256 features, which would not fit in registers   |
// | a lane    | of keys g and g + 8, 8 features in every 32, with g = lane / 4                            |
//
// Keys and values go from memory straight to the MMA's registers, and a tile's registers are loaded again as
// soon as the MMA has read them. The output is accumulated transposed, so that the 8 heads are its narrow
// side.
//
// With a short context the time is a chain of latencies. So a warp requests its first tile before it knows
// the length, every block prepares the new token for itself while it waits, and the new key and value come
// from shared memory and not back from the cache.
#include <algorithm>

#include "kernels/attention_sm80/partials.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/ptx/cluster_sm90.cuh"

namespace nvfp4 {
namespace attention {
namespace {

constexpr int kTileKeys = 16, kTileHeads = 8;

template <int kDim>
constexpr int kWarpsPerTile = kDim > 256 ? 2 : 1;

template <class T, int kDim>
struct Shared {
  static constexpr int kRow = attention_partial_floats(kDim),
                       kTiles = kMaxAttentionWarps / kWarpsPerTile<kDim>;

  // The queries, then the key and the value. The padding puts neighbouring rows in different banks.
  alignas(16) T token[kTileHeads + 2][kDim + 32];
  alignas(16) float of_warps[kTiles][kTileHeads][kRow];
  alignas(16) float of_blocks[kMaxAttentionCluster][kRow];  // For the heads that this block finishes.
  uint64_t barrier;
};

// Transposes the 8 x 8 matrix of which each lane holds two elements.
__device__ __forceinline__ uint32_t transposed(uint32_t pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

template <class T>
__device__ __forceinline__ uint32_t rounded_pair(float low, float high) {
  uint32_t pair;
  elements::store_aligned(reinterpret_cast<T*>(&pair), {low, high});
  return pair;
}

// What a block works on.
struct Work {
  int sequence, kv_head, first_head, heads, split;

  __device__ explicit Work(const AttentionProblem& p) : sequence(blockIdx.y), kv_head(blockIdx.z) {
    const int tile = blockIdx.x < p.splits ? 0 : blockIdx.x / p.splits, first_in_group = tile * kTileHeads;
    first_head = kv_head * p.group + first_in_group;
    heads = min(kTileHeads, p.group - first_in_group);
    split = blockIdx.x - tile * p.splits;
  }
};

// One warp's pass over its tiles.
template <class T, int kDim, bool kAligned>
class Mainloop {
 public:
  __device__ Mainloop(const AttentionProblem& p, Shared<T, kDim>& shared, const Work& work)
      : p_(p), shared_(shared), warp_(warp_index()), g_(threadIdx.x % 32 / 4), t_(threadIdx.x % 4) {
    first_feature_ = warp_ % kHalves * (kDim / kHalves) + 8 * t_;
    offset_ = (int64_t{work.sequence} * p.capacity * p.kv_heads + work.kv_head) * p.head_dim + first_feature_;
    first_key_ = (warp_ / kHalves * p.splits + work.split) * kTileKeys;
    if (first_key_ < p.capacity) load(keys_, p.keys, first_key_), load(values_, p.values, first_key_);
  }

  // Has L2 fetch the second tile, so that memory works while the new token is prepared. Later ones gain
  // nothing.
  __device__ void prefetch(int count) const {
    const int lane = threadIdx.x % 32, key = first_key_ + step() + lane % kTileKeys;
    if (key >= count) return;
    const T* row = static_cast<const T*>(lane < kTileKeys ? p_.keys : p_.values) + offset_ - 8 * t_ +
                   int64_t{key} * (p_.kv_heads * p_.head_dim);
#pragma unroll
    for (int d = 0; d < kDim / kHalves; d += 128 / sizeof(T)) {
      if (first_feature_ - 8 * t_ + d < p_.head_dim) asm volatile("prefetch.global.L2 [%0];" ::"l"(row + d));
    }
  }

  // Attends to the first `count` entries of the cache. `own` is that of the new token, or -1.
  __device__ void run(int heads, int count, int own) {
    const T* query = shared_.token[min(g_, heads - 1)] + first_feature_;
    // Where warps exchange scores, all make as many steps as the first. A tile past the end adds nothing.
    const int end = count + (kHalves == 1 ? 0 : warp_ / kHalves * p_.splits * kTileKeys);
    for (int first = first_key_, parity = 0; first < end; first += step(), parity ^= 1) {
      const bool has_own = unsigned(own - first) < kTileKeys, has_more = first + step() < count;
      if (has_own) replace(keys_, shared_.token[heads], own - first);
      const float4 scores = score(query);
      if (has_more) load(keys_, p_.keys, first + step());
      const uint2 weights = soften(kHalves == 1 ? scores : add_other_half(scores, parity), count - first);

      if (has_own) replace(values_, shared_.token[heads + 1], own - first);
      if (count - first < kTileKeys) clear_from(count - first);
      accumulate(weights);
      if (has_more) load(values_, p_.values, first + step());
    }
  }

  __device__ void store_partial(int heads) {
    auto& rows = shared_.of_warps[warp_ / kHalves];
    if constexpr (kHalves == 2) __syncthreads();  // The exchanges of scores used these rows.
    sum_ += __shfl_xor_sync(~0u, sum_, 1);
    sum_ += __shfl_xor_sync(~0u, sum_, 2);
    if (t_ == 0 && warp_ % kHalves == 0) *reinterpret_cast<float4*>(rows[g_] + kDim) = {largest_, sum_};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float4 low = out_[i][0], high = out_[i][1];
      const int at = warp_ % kHalves * (kDim / kHalves) + 32 * i + 4 * g_;
      if (2 * t_ < heads) *reinterpret_cast<float4*>(rows[2 * t_] + at) = {low.x, low.z, high.x, high.z};
      if (2 * t_ + 1 < heads)
        *reinterpret_cast<float4*>(rows[2 * t_ + 1] + at) = {low.y, low.w, high.y, high.w};
    }
  }

 private:
  static constexpr int kHalves = kWarpsPerTile<kDim>, kVectors = kDim / kHalves / 32;
  using Tile = uint4[2][kVectors];

  __device__ int step() const { return p_.warps / kHalves * p_.splits * kTileKeys; }

  // Features past head_dim stay zero, and keys past the capacity repeat the last.
  __device__ void load(Tile& tile, const void* cache, int first) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int key = min(first + 8 * h + g_, p_.capacity - 1);
      const T* row = static_cast<const T*>(cache) + offset_ + int64_t{key} * (p_.kv_heads * p_.head_dim);
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const bool inside = first_feature_ + 32 * i < p_.head_dim;
        if constexpr (kAligned) {
          load_streaming(tile[h][i], row + 32 * i, inside);
        } else if (inside) {
          tile[h][i] = load_16_bytes(row + 32 * i);
        }
      }
    }
  }

  __device__ void replace(Tile& tile, const T* row, int key) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        if (key == 8 * h + g_) tile[h][i] = *reinterpret_cast<const uint4*>(row + first_feature_ + 32 * i);
      }
    }
  }

  // What lies past the last token has the weight 0, but may be NaN.
  __device__ void clear_from(int key) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        if (8 * h + g_ >= key) values_[h][i] = {};
      }
    }
  }

  // Returns head g's scores for keys 2t, 2t + 1, 2t + 8 and 2t + 9.
  __device__ float4 score(const T* query) {
    float4 sums[2][2] = {};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const uint4 q = *reinterpret_cast<const uint4*>(query + 32 * i);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        // Rows g and g + 8 hold the same head, and each is right for one of the two MMAs.
        mma_sync<T>(sums[h][0], {q.x, q.z, q.y, q.w}, keys_[h][i].x, keys_[h][i].y);
        mma_sync<T>(sums[h][1], {q.x, q.z, q.y, q.w}, keys_[h][i].z, keys_[h][i].w);
      }
    }
    return {sums[0][0].x + sums[0][1].z, sums[0][0].y + sums[0][1].w, sums[1][0].x + sums[1][1].z,
            sums[1][0].y + sums[1][1].w};
  }

  // The two warps exchange their sums where their result will go. The whole block calls this.
  __device__ float4 add_other_half(float4 scores, int parity) {
    float4* halves = reinterpret_cast<float4*>(shared_.of_warps[warp_ / 2][parity]);
    halves[threadIdx.x % 64] = scores;
    __syncthreads();
    return scores + halves[threadIdx.x % 64 ^ 32];
  }

  // One step of the online softmax, over the tile's first `count` keys. Returns the MMA's B fragment.
  __device__ uint2 soften(float4 scores, int count) {
    float x[] = {scores.x, scores.y, scores.z, scores.w}, largest = largest_;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      x[j] = 2 * t_ + j % 2 + j / 2 * 8 < count ? x[j] * (p_.scale * float(M_LOG2E)) : -INFINITY;
      largest = fmaxf(largest, x[j]);
    }
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 1));
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 2));
    const float kept = power_of_2(largest_ - largest);
    largest_ = largest;
    sum_ *= kept;
#pragma unroll
    for (int j = 0; j < 4; ++j) sum_ += x[j] = power_of_2(x[j] - largest);

    // A lane accumulates heads 2t and 2t + 1.
    const float even = __shfl_sync(~0u, kept, 8 * t_), odd = __shfl_sync(~0u, kept, 8 * t_ + 4);
#pragma unroll
    for (auto& pair : out_) {
#pragma unroll
      for (float4& out : pair) out = {out.x * even, out.y * odd, out.z * even, out.w * odd};
    }
    return {rounded_pair<T>(x[0], x[1]), rounded_pair<T>(x[2], x[3])};
  }

  __device__ void accumulate(uint2 weights) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const uint4 low = values_[0][i], high = values_[1][i];
      mma_sync<T>(out_[i][0], {transposed(low.x), transposed(low.y), transposed(high.x), transposed(high.y)},
                  weights.x, weights.y);
      mma_sync<T>(out_[i][1], {transposed(low.z), transposed(low.w), transposed(high.z), transposed(high.w)},
                  weights.x, weights.y);
    }
  }

  const AttentionProblem& p_;
  Shared<T, kDim>& shared_;
  const int warp_, g_, t_;
  int first_feature_, first_key_;
  int64_t offset_;
  Tile keys_ = {}, values_ = {};
  float4 out_[kVectors][2] = {};
  float largest_ = kNoScore, sum_ = 0;
};

// Starts on a row of Shared::token. Past the last one, it repeats that.
template <class T, int kDim, bool kAligned>
__device__ __forceinline__ auto start_row(const AttentionProblem& p, const Work& work, int row, int rows) {
  const int past_queries = min(row, rows - 1) - work.heads;
  const AttentionInput& input = past_queries < 0 ? p.q : past_queries == 0 ? p.k : p.v;
  const int head = past_queries < 0 ? (work.first_head + work.heads + past_queries) << p.gated : work.kv_head;
  return TokenHead<T, kDim, kAligned>(p, input, work.sequence, head * p.head_dim,
                                      past_queries > 0 ? 0 : p.rotary_dim);
}

// Writes the new key and value to entry `own`. Only the unaligned form takes caches that are not updated in
// place.
template <class T, int kDim, bool kAligned>
__device__ __forceinline__ void append(const AttentionProblem& p, const Work& work,
                                       const Shared<T, kDim>& shared, int own) {
  const int d = (blockDim.x - 1 - threadIdx.x) / 2 * 8, is_value = threadIdx.x % 2;
  if (d >= p.head_dim) return;
  const auto offset = [&](int entry) {
    return ((int64_t{work.sequence} * p.capacity + entry) * p.kv_heads + work.kv_head) * p.head_dim + d;
  };
  const T* from = static_cast<const T*>(is_value ? p.values : p.keys);
  T* to = static_cast<T*>(is_value ? p.new_values : p.new_keys);
  if (!kAligned && from != to) {
#pragma unroll 1
    for (int entry = 0; entry < p.capacity; ++entry)
      store_vector<false>(to + offset(entry), load_vector<false>(from + offset(entry)));
  }
  store_vector<kAligned>(to + offset(own),
                         *reinterpret_cast<const uint4*>(shared.token[work.heads + is_value] + d));
}

// Merges the warps' results, and then the cluster's: block r finishes the heads r, r + splits, ...
template <class T, int kDim, bool kAligned>
__device__ __forceinline__ void finish(const AttentionProblem& p, const Work& work, Shared<T, kDim>& shared) {
  constexpr int kRow = Shared<T, kDim>::kRow, kTiles = Shared<T, kDim>::kTiles, kQuads = kDim / 4;
  const uint32_t barrier = shared_address(&shared.barrier);
  if (p.clustered) cluster_wait();
  for (int i = threadIdx.x; i < work.heads * kQuads; i += blockDim.x) {
    const int head = i / kQuads, quad = i % kQuads;
    if (4 * quad >= p.head_dim) continue;
    const Partial total = merge_rows<kTiles>(shared.of_warps[0][head], kTileHeads * kRow,
                                             p.warps / kWarpsPerTile<kDim>, kDim, quad);
    const float4 statistics = {total.largest, total.sum};
    if (p.splits == 1) {
      store_result<T, kAligned>(p, work.sequence, work.first_head + head, quad, total);
    } else if (p.clustered) {
      const int owner = head & (p.splits - 1);
      const uint32_t row = map_to_rank(shared_address(shared.of_blocks[head - owner + work.split]), owner);
      store_async(row + 16 * quad, total.out, map_to_rank(barrier, owner));
      if (quad == 0) store_async(row + 4 * kDim, statistics, map_to_rank(barrier, owner));
    } else {
      const int64_t index = int64_t{work.sequence} * p.kv_heads * p.group + work.first_head + head;
      float* row = p.partials + (index * p.splits + work.split) * attention_partial_floats(p.head_dim);
      store_vector<kAligned>(row + 4 * quad, bit_cast<uint4>(total.out));
      if (quad == 0) store_vector<kAligned>(row + p.head_dim, bit_cast<uint4>(statistics));
    }
  }
  if (!p.clustered || work.split >= work.heads) return;

  const int owned = ((work.heads - work.split - 1) >> (__ffs(p.splits) - 1)) + 1;  // A division is slow.
  if (threadIdx.x == 0) barrier_expect(barrier, owned * p.splits * 4 * attention_partial_floats(p.head_dim));
  barrier_wait<Scope::kCluster>(barrier, 0);
  for (int i = threadIdx.x; i < owned * kQuads; i += blockDim.x) {
    const int first = i / kQuads * p.splits, quad = i % kQuads;
    if (4 * quad >= p.head_dim) continue;
    store_result<T, kAligned>(
        p, work.sequence, work.first_head + first + work.split, quad,
        merge_rows<kMaxAttentionCluster>(shared.of_blocks[first], kRow, p.splits, kDim, quad));
  }
}

template <class T, int kDim, bool kAligned>
__global__ void __launch_bounds__(32 * kMaxAttentionWarps, 1)
    nvfp4_attention(const __grid_constant__ AttentionProblem p) {
  extern __shared__ __align__(16) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<T, kDim>*>(memory);
  const Work work(p);
  const uint32_t position = load_global<uint32_t, kAligned>(p.positions + work.sequence);

  constexpr int kLanes = TokenHead<T, kDim, kAligned>::kLanes;
  const int rows = work.heads + (p.k.data ? 2 : 0), row = threadIdx.x / kLanes;
  const auto head = start_row<T, kDim, kAligned>(p, work, row, rows);
  Mainloop<T, kDim, kAligned> mainloop(p, shared, work);
  if (p.clustered) {
    if (threadIdx.x == 0) barrier_init(shared_address(&shared.barrier), 1), fence_barrier_init();
    cluster_arrive();
  }
  const int count = min(position, uint32_t(p.capacity - 1)) + 1;
  const int own = !p.k.data ? -1 : int(position < p.capacity ? position : position % p.capacity);
  mainloop.prefetch(count);
  head.finish(row < rows ? shared.token[row] : nullptr);
  // A warp takes part as a whole, for its shuffles.
  for (int next = row + blockDim.x / kLanes; next - threadIdx.x % 32 / kLanes < rows;
       next += blockDim.x / kLanes)
    start_row<T, kDim, kAligned>(p, work, next, rows).finish(next < rows ? shared.token[next] : nullptr);
  __syncthreads();

  // The last block's last warps have the fewest tiles.
  if (p.k.data && blockIdx.x == gridDim.x - 1) append<T, kDim, kAligned>(p, work, shared, own);
  mainloop.run(work.heads, count, own);
  mainloop.store_partial(work.heads);
  __syncthreads();
  finish<T, kDim, kAligned>(p, work, shared);
}

// One block for each head of each sequence, and one thread for each quad.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kMaxAttentionHeadDim / 4)
    nvfp4_attention_merge(const __grid_constant__ AttentionProblem p) {
  const int row = attention_partial_floats(p.head_dim);
  const float* rows = p.partials + (int64_t{blockIdx.y} * gridDim.x + blockIdx.x) * p.splits * row;
  constexpr int kBatch = kAligned ? 16 : 1;
  Partial total;
  for (int first = 0; first < p.splits; first += kBatch) {
    total = merge({total, merge_rows<kBatch, kAligned>(rows + first * row, row, p.splits - first, p.head_dim,
                                                       threadIdx.x)});
  }
  store_result<T, kAligned>(p, blockIdx.y, blockIdx.x, threadIdx.x, total);
}

template <class T, int kDim, bool kAligned>
cudaError_t launch_kernels(const AttentionProblem& p, cudaStream_t stream) {
  const LaunchShape shape = {dim3(ceil_div(p.group, kTileHeads) * p.splits, p.batch, p.kv_heads),
                             dim3(32 * p.warps), sizeof(Shared<T, kDim>), p.clustered ? p.splits : 1};
  if (auto status = launch(preloaded<nvfp4_attention<T, kDim, kAligned>>(), shape, stream, p)) return status;
  if (p.clustered || p.splits == 1) return cudaSuccess;
  return launch(preloaded<nvfp4_attention_merge<T, kAligned>>(),
                {dim3(p.kv_heads * p.group, p.batch), dim3(p.head_dim / 4)}, stream, p);
}

template <class T>
cudaError_t launch_for_type(const AttentionProblem& p, cudaStream_t stream) {
  const std::initializer_list<const void*> operands = {p.q.data, p.k.data, p.v.data,    p.q.gain,
                                                       p.k.gain, p.cos,    p.sin,       p.keys,
                                                       p.values, p.out,    p.positions, p.partials};
  const bool is_in_place = !p.k.data || (p.new_keys == p.keys && p.new_values == p.values);
  if (!is_in_place ||
      !std::all_of(operands.begin(), operands.end(), [](const void* at) { return is_aligned(at, 16); }))
    return launch_kernels<T, kMaxAttentionHeadDim, false>(p, stream);
  if (p.head_dim <= 64) return launch_kernels<T, 64, true>(p, stream);
  if (p.head_dim <= 128) return launch_kernels<T, 128, true>(p, stream);
  if (p.head_dim <= 256) return launch_kernels<T, 256, true>(p, stream);
  return launch_kernels<T, kMaxAttentionHeadDim, true>(p, stream);
}

}  // namespace
}  // namespace attention

cudaError_t load_attention() { return load_listed_kernels(); }

cudaError_t launch_attention(const AttentionProblem& problem, cudaStream_t stream) {
  return problem.type == DType::kBF16 ? attention::launch_for_type<__nv_bfloat16>(problem, stream)
                                      : attention::launch_for_type<__half>(problem, stream);
}

}  // namespace nvfp4
