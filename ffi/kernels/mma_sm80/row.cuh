// The mma kernel for one row of x a block: a dense product with M = 1, a row of a grouped product, or a token
// of a weighted sum. It has every fused form, and the main loop of kernel.cuh.
//
//   who       owns
//   block     one row of one result, and an even share of its tiles of 16 weight rows
//   warp      every k_warps-th chunk of 256 k, in every (warps / k_warps)-th tile. In a weighted sum, the
//             warps along K are first divided among the token's terms
//   thread    at the end, one weight row: it adds the warps' sums and runs the epilogue
//
//   threadIdx   lane, warp along K, warp along N
//   blockIdx    share of the tiles, row
//
// Such a product takes a few microseconds, and a hundred instructions in each warp add 0.2 to that. So this
// kernel has one pass, no clusters, no tail in N and no table of groups. It prepares x while each lane holds
// 8 values of a chunk, before every lane gets the 64 that it multiplies.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/mma_sm80/operands.cuh"

namespace nvfp4::mma {

enum class Row { kDense, kGrouped, kCombined };

constexpr int kRowXBytes = MmaTiling::kRowXBytes, kLineBytes = MmaTiling::kLineBytes;
constexpr int kSquares = MmaTiling::kSquares, kProducts = kSquares + kLineBytes;

struct RowResult {
  Partition partition;
  uint32_t first_block, group_rows;
  const uint8_t *codes[2], *scales[2];  // Of a lane's two weight rows: adjacent ones, or gate's and up's.
};

// Each 64 bytes of these cost a cache miss, so they are in the order of use. Weights are addressed by their
// blocks of 16 k.
struct RowParameters {
  const void* x;
  OptionalOperand gain;
  uint32_t k, term_warps_log2;
  uint32_t later_results[kMaxWeights - 1];  // Their first blocks.
  uint32_t pair_blocks, gated;              // From a lane's weight rows to the next lane's.
  RowResult results[kMaxWeights];
  uint32_t tile_stride, k_stride, n_warps_log2, normalizes;
  float norm_offset, norm_epsilon, per_k;
  Activation activation;
  OptionalOperand residual;
  const int32_t *group_sizes, *indices;  // Those of the gather, or the positions of the terms.
  const float* term_weights;
  uint32_t groups, m, last_index, terms;
  Epilogue epilogues[kMaxWeights];
  uint32_t widths[kMaxWeights];

  RowParameters(const MatmulProblem& p, const MmaTiling& t) : results{} {
    const Fusion& f = p.fusion;
    const bool combined = f.forms & kCombine;
    x = p.x, gain = f.norm_gain, k = p.k;
    term_warps_log2 = __builtin_ctz(t.k_warps / t.terms), k_stride = kChunkK << term_warps_log2;
    gated = (f.forms & kGated) != 0, pair_blocks = k / 8 >> gated;
    n_warps_log2 = __builtin_ctz(t.warps / t.k_warps), tile_stride = kTileN / 2 * pair_blocks << n_warps_log2;
    normalizes = f.forms & kNorm, norm_offset = f.norm_offset, norm_epsilon = f.norm_epsilon, per_k = 1.0 / k;
    activation = f.activation, residual = combined ? f.combine.residual : f.residual;
    group_sizes = p.group_sizes, groups = p.groups, m = p.m;
    indices = combined ? f.combine.positions : f.gather, last_index = (combined ? m : f.x_rows) - 1;
    term_weights = f.combine.weights, terms = f.combine.terms;

    ResultTiles tiles = {};
    for (int i = 0; i < f.results(); ++i) tiles[i] = f.weights[i].n / (kTileN >> gated);
    const ResultTiles blocks = share_clusters(tiles, t.clusters);
    for (uint32_t i = 0, first = 0; i < kMaxWeights; first += blocks[i++]) {
      const Weight &w = f.weights[i], &up = f.weights[1];
      epilogues[i] = w.epilogue, widths[i] = w.n;
      if (i) later_results[i - 1] = first;
      if (!blocks[i]) continue;
      results[i] = {{tiles[i], blocks[i]},
                    first,
                    uint32_t(w.group_rows),
                    {w.codes, gated ? up.codes : w.codes + k / 2},
                    {w.block_scales, gated ? up.block_scales : w.block_scales + k / 16}};
    }
    if (combined) epilogues[0].y = f.combine.y, epilogues[0].y_type = f.combine.y_type;
  }
};

// Finds the group of a row, in each warp by itself.
template <bool kAligned>
class GroupSearch {
  static constexpr int kLaneGroups = 4;

 public:
  // Issues the first loads.
  __device__ explicit GroupSearch(const RowParameters& p) : p_(p) { load(0); }

  // Counts the groups that end at or before the row. A size counts as M at most, so their sum fits.
  __device__ __forceinline__ uint32_t group_of(uint32_t row) {
    if (!p_.group_sizes) return row / (p_.m / p_.groups);
    uint32_t ended = 0, earlier = 0, first = 0;
#pragma unroll 1
    while (true) {
      uint32_t ends[kLaneGroups], own = 0;
#pragma unroll
      for (int i = 0; i < kLaneGroups; ++i) ends[i] = own += min(max(sizes_[i], 0), int(p_.m));
      uint32_t through = own;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const uint32_t below = __shfl_up_sync(kAllLanes, through, distance);
        if (threadIdx.x >= distance) through += below;
      }
#pragma unroll
      for (uint32_t end : ends) ended += earlier + through - own + end <= row;
      if ((first += 32 * kLaneGroups) >= p_.groups) return __reduce_add_sync(kAllLanes, ended);
      load(first);
      earlier += __shfl_sync(kAllLanes, through, 31);
    }
  }

 private:
  __device__ __forceinline__ void load(uint32_t first) {
    const uint32_t own = first + threadIdx.x * kLaneGroups, count = p_.group_sizes ? p_.groups : 0;
#pragma unroll
    for (int i = 0; i < kLaneGroups; ++i)
      sizes_[i] = own + i < count ? load_global<int32_t, kAligned>(p_.group_sizes + own + i) : 0;
  }

  const RowParameters& p_;
  int sizes_[kLaneGroups];
};

// A warp's next chunk of x and of the gain, 8 values for each lane. They come by asynchronous copies: a wait
// for a plain load would also wait for the weights, which the compiler counts with it.
template <class C, bool kCanNormalize>
class RowChunk {
  using X = typename C::X;

 public:
  // The four vectors that a warp reads together lie in different banks.
  __device__ RowChunk(const RowParameters& p, uint32_t shared)
      : p_(p),
        shared_(shared),
        buffer_(shared + (threadIdx.z * blockDim.y + threadIdx.y) * kRowXBytes),
        own_(buffer_ + (threadIdx.x ^ threadIdx.x / 8 % 2) * 16) {}

  // Past K, it writes zeros.
  __device__ __forceinline__ void copy(uint32_t row, uint32_t first_k) const {
    const uint32_t k = first_k + threadIdx.x * 8;
    copy_vector<C::kAligned>(own_, static_cast<const X*>(p_.x) + (uint64_t{row} * p_.k + k), k < p_.k);
    if (kCanNormalize && p_.gain.data) {
      const bool is_wide = p_.gain.type == DType::kF32;
      const char* const gain = static_cast<const char*>(p_.gain.data) + (k << (is_wide ? 2 : 1));
      copy_vector<C::kAligned>(own_ + kPlaneBytes, gain, k < p_.k);
      if (is_wide) copy_vector<C::kAligned>(own_ + 2 * kPlaneBytes, gain + 16, k < p_.k);
    }
    commit_copies();
  }

  __device__ __forceinline__ void read(XChunk<C>& to, bool is_last) {
    wait_copies<0>();
    uint4 x = shared_at<uint4>(own_);
    if (kCanNormalize && p_.normalizes) normalize(x, is_last);
    uint32_t pairs[4];
    interleave(x, pairs);
    shared_at<uint4>(own_) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    __syncwarp();
    const uint32_t first = buffer_ + (threadIdx.x % 4 * 4 + threadIdx.x / 2 % 2) * 16;
#pragma unroll
    for (int run = 0; run < 8; ++run) {
      const uint4 vector = shared_at<uint4>((first ^ run % 4 * 16) + run / 4 * 256);
      memcpy(to.pairs[run / 4][run % 4][0][0], &vector, sizeof vector);
    }
    __syncwarp();
  }

 private:
  // Sums the squares and applies the gain. 1/rms waits for the epilogue.
  __device__ __forceinline__ void normalize(uint4& vector, bool is_last) {
    float x[8], gain[8];
    elements::load_aligned(reinterpret_cast<const X*>(&vector), x);
#pragma unroll
    for (float value : x) squares_ = fmaf(value, value, squares_);
    if (is_last && threadIdx.z == 0) {
      const float sum = warp_sum(squares_);
      if (threadIdx.x == 0) shared_at<float>(shared_ + kSquares + threadIdx.y * 4) = sum;
    }
    if (!p_.gain.data) return;
    read_gain(own_ + kPlaneBytes, p_.gain.type, p_.norm_offset, gain);
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] *= gain[i];
    elements::store_aligned(reinterpret_cast<X*>(&vector), x);
  }

  const RowParameters& p_;
  const uint32_t shared_, buffer_, own_;
  float squares_ = 0;
};

// Adds a line of the warps' sums.
__device__ __forceinline__ float add_line(uint32_t line) {
  float4 parts[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    parts[i] = !i || 4 * i < blockDim.y ? shared_at<float4>(line + 16 * i) : float4{};
  const float4 sum = (parts[0] + parts[1]) + (parts[2] + parts[3]);
  return (sum.x + sum.y) + (sum.z + sum.w);
}

template <class X, Row kRow, bool kAligned>
__global__ void __launch_bounds__(512, 1) nvfp4_mma_row(const __grid_constant__ RowParameters p) {
  using C = Config<X, 1, kAligned ? Variant::kDense : Variant::kUnaligned>;
  constexpr bool kCombined = kRow == Row::kCombined;
  constexpr bool kCanNormalize = !kCombined && std::is_same_v<X, __nv_bfloat16>;
  extern __shared__ __align__(128) uint8_t memory[];
  const uint32_t shared = shared_address(memory), lane = threadIdx.x;

  // The row of x, and its matrix. A warp without one has nothing to multiply.
  uint32_t k = threadIdx.y * kChunkK, x_row = 0, group = 0;
  float term_weight = 0;
  RowChunk<C, kCanNormalize> next_x(p, shared);
  if constexpr (kRow == Row::kDense) {
    next_x.copy(0, k);
  } else {
    GroupSearch<kAligned> search(p);
    const uint32_t term = threadIdx.y >> p.term_warps_log2;
    const uint32_t index = kCombined ? blockIdx.y * p.terms + min(term, p.terms - 1) : blockIdx.y;
    if (kCombined) term_weight = load_global<float, kAligned>(p.term_weights + index), k &= p.k_stride - 1;
    x_row =
        p.indices ? min(max(load_global<int32_t, kAligned>(p.indices + index), 0), int(p.last_index)) : index;
    next_x.copy(x_row, k);
    group = search.group_of(kCombined ? x_row : index);
    if (group >= p.groups || (kCombined && term >= p.terms)) k = p.k;
  }

  const uint32_t index =
      kCombined ? 0 : (blockIdx.x >= p.later_results[0]) + (blockIdx.x >= p.later_results[1]);
  const RowResult& result = p.results[index];
  const uint32_t first_tile = result.partition.begin(blockIdx.x - result.first_block);
  const uint32_t tiles = result.partition.size(blockIdx.x - result.first_block);
  const uint32_t first_row = group * result.group_rows;
  if (threadIdx.z >= tiles) k = p.k;

  const uint64_t matrix = uint64_t{first_row} * (p.k / 16);
  const uint8_t* const codes[2] = {result.codes[0] + matrix * 8, result.codes[1] + matrix * 8};
  const uint8_t* const scales[2] = {result.scales[0] + matrix, result.scales[1] + matrix};
  const uint32_t lane_k = k + lane % 4 * kLaneK;
  uint32_t block = ((first_tile + threadIdx.z) * (kTileN / 2) + lane / 4) * p.pair_blocks + lane_k / 16;
  int left = p.k - lane_k;  // Of K, from this lane's next load on.
  WeightChunk weights;
  auto load_weights = [&] {
    load_chunk<kAligned>(weights, {codes[0] + uint64_t{block} * 8, codes[1] + uint64_t{block} * 8},
                         {scales[0] + block, scales[1] + block}, {left > 0, left > kHalfK});
  };
  load_weights();

  // The epilogue's operands, which nothing waits for until the end.
  const uint32_t own_row = thread_index(), gated = !kCombined && p.gated;
  const uint32_t n = first_tile * kTileN + own_row >> gated;
  const Epilogue& epilogue = p.epilogues[index + (own_row & gated)];
  const bool has_product = kRow != Row::kGrouped || group < p.groups;
  ColumnLoad<kAligned> column({}, 0, false);
  uint32_t residual = 0;
  uint64_t offset = n;
  if (own_row < tiles * kTileN) {
    if (kRow != Row::kDense) offset += uint64_t{blockIdx.y} * p.widths[index];
    if (!kCombined) column = {epilogue, first_row + n, has_product};
    if (p.residual.data) residual = load_bits<kAligned>(p.residual, offset);
  }

  // Lanes g,0 and g,1 keep the sums of weight rows 2g and 2g + 1.
  const uint32_t lane_row = lane / 4 * 2 + lane % 2, line_stride = blockDim.z * kTileN * kLineBytes;
  const uint32_t lane_line = shared + kProducts + lane_row * kLineBytes + threadIdx.y * 4;
  const uint32_t first_line = opaque(lane_line + threadIdx.z * kTileN * kLineBytes);
  const uint32_t lines_end = opaque(lane_line + tiles * kTileN * kLineBytes);
  const bool keeps_sum = lane % 4 < 2;
  if (k < p.k) {
    // After its last tile, a warp goes back to the first, in the next chunk.
    const uint32_t wrap =
        opaque(p.k_stride / 16 - (tiles - 1 - threadIdx.z >> p.n_warps_log2) * p.tile_stride);
    // Each term of a weighted sum has its own second-level scales, which come with its weights.
    const uint32_t first_scale = first_row + (first_tile + threadIdx.z) * kTileN + lane_row;
    uint32_t row = first_scale;
    float next_scale = 0;
    auto load_scale = [&] {
      if (kCombined) next_scale = load_global<float, kAligned>(epilogue.row_scales + row);
    };
    load_scale();
    bool accumulates = false, more;
    do {
      XChunk<C> x;
      more = (k += p.k_stride) < p.k;
      next_x.read(x, !more);
      if (more) next_x.copy(x_row, k);
      uint32_t line = first_line;
      bool last;
#pragma unroll 1
      do {
        const float scale = next_scale;
        const float earlier = accumulates ? shared_at<float>(line) : 0;
        last = line + line_stride >= lines_end;
        block += last ? wrap : p.tile_stride, left -= last ? p.k_stride : 0;
        row = last ? first_scale : row + blockDim.z * kTileN;
        float4 accumulators[1] = {};
        multiply(weights, x, accumulators);
        load_weights(), load_scale();
        float sum = lane % 2 ? accumulators[0].z : accumulators[0].x;
        if (kCombined) sum = __fmul_rn(__fmul_rn(sum * Unpack<X>::kUnit, scale), term_weight);
        if (keeps_sum) shared_at<float>(line) = earlier + sum;
        line += line_stride;
      } while (!last);
      accumulates = keeps_sum;
    } while (more);
  } else {
    wait_copies<0>();
    if (kCanNormalize && threadIdx.z == 0 && lane == 0)
      shared_at<float>(shared + kSquares + threadIdx.y * 4) = 0;
#pragma unroll 1
    for (uint32_t line = first_line; keeps_sum && line < lines_end; line += line_stride)
      shared_at<float>(line) = 0;
  }

  __syncthreads();
  if (own_row >= tiles * kTileN) return;
  float y = add_line(shared + kProducts + own_row * kLineBytes);
  if (kCanNormalize && p.normalizes && has_product)
    y *= rsqrtf(fmaf(add_line(shared + kSquares), p.per_k, p.norm_epsilon));
  if (!kCombined) y = column.get(epilogue).apply(y * Unpack<X>::kUnit);
  if (gated) y = __fmul_rn(activate(p.activation, y), __shfl_xor_sync(kAllLanes, y, 1));
  y += float_of(p.residual.type, residual);
  store_results<kAligned>(p.epilogues[index], offset, 0, !(own_row & gated), y, 0);
}

inline LaunchShape row_launch_shape(int64_t rows, const MmaTiling& t) {
  return {dim3(t.clusters, rows), dim3(32, t.k_warps, t.warps / t.k_warps), t.row_shared_bytes()};
}

}  // namespace nvfp4::mma
