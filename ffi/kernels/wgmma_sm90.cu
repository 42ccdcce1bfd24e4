// y = x * dequantize(w)^T + bias on Hopper's warpgroup MMA, dense or grouped.
//
// Weights are unpacked straight into the MMA's A registers. Tokens are its columns, which it reads from shared
// memory as TMA left them, so each lane picks the codes that match x's own order and nothing is permuted.
//
//   who        owns
//   cluster    a tile of `tokens` rows of x by `warpgroups` x 64 weight rows; without split K, tile after tile
//   block      an even share of the tile's K; or, with multicast, one of two tiles that share x
//   producer   one warp, which keeps a ring of stages full, across tiles too
//   consumer   warp w: weight rows 16w to 16w + 15
//   lane g,t   rows 2g and 2g + 1 of those; byte t of each word of codes; in the end tokens 2t and 2t + 1 of each 8
//
// With split K, the blocks send their sums to each other's shared memory, to be added in the order of K.
#include <type_traits>

#include "kernels/cluster_sm90.cuh"
#include "kernels/epilogue.cuh"
#include "kernels/launch.cuh"
#include "kernels/ptx_sm80.cuh"
#include "kernels/tensor_core.h"
#include "kernels/tma_sm90.cuh"
#include "kernels/token_tiles.cuh"
#include "kernels/unpack.cuh"
#include "kernels/wgmma_sm90.cuh"

#ifndef SHUFFLE
#define SHUFFLE 0
#endif
namespace nvfp4 {
namespace {

constexpr int kLineBytes = 128;  // A row of a swizzled box: 64 columns of x, or a chunk of codes.

// Tiles are ordered in bands of this many token tiles, so that those in flight share x and weights in L2.
constexpr uint32_t kBand = 4;

struct Parameters {
  CUtensorMap x, codes, block_scales;
  MatmulProblem problem;
  WgmmaTiling tiling;
  uint32_t terms;      // Rows of x for each token: 2 for float32.
  uint32_t tile_tokens, dense_token_tiles;
  uint32_t row_tiles;  // Of a cluster.
  uint32_t stages, chunk_slots;
  uint32_t chunk_ring, barriers, group_table;  // Offsets in shared memory, where the ring of x comes first.
  uint32_t first_chunk[9];                     // By rank, and the end.
  bool boxed_scales;                           // TMA needs rows of scales that are a multiple of 16 bytes.
};

struct Tile {
  TokenTile tokens;
  int first_row;
};

// Where a block stands in the work. Producer and consumers walk it in step.
class Schedule {
 public:
  __device__ Schedule(const Parameters& p, int* group_table)
      : p_(p), token_tiles_(p.problem, p.problem.group_sizes, p.tile_tokens, group_table), count_(p.problem.group_sizes ? token_tiles_.size() : p.dense_token_tiles) {}

  template <class Visit>
  __device__ __forceinline__ void for_each_tile(Visit visit) const {
    for (uint32_t index = cluster_index(); index < count_ * p_.row_tiles; index += p_.tiling.clusters) {
      uint32_t token_tile = 0, row_tile = index;
      if (count_ > 1) {
        const uint32_t band = index / (kBand * p_.row_tiles) * kBand, height = min(kBand, count_ - band);
        const uint32_t within = index - band * p_.row_tiles;
        token_tile = band + within % height, row_tile = within / height;
      }
      if (p_.tiling.multicast > 1) row_tile = 2 * row_tile + cluster_rank();
      visit(Tile{token_tiles_[token_tile], int(row_tile * p_.tiling.rows())});
    }
  }

 private:
  const Parameters& p_;
  const TokenTiles token_tiles_;
  const uint32_t count_;
};

// A place in the rings. A stage has a `full` barrier, and an `empty` one right after it.
struct Cursor {
  uint32_t stage = 0, parity = 0, chunk_slot = 0;

  __device__ uint32_t full(const Parameters& p, uint32_t shared) const { return shared + p.barriers + stage * 16; }
  __device__ void next_stage(const Parameters& p) {
    if (++stage == p.stages) stage = 0, parity ^= 1;
  }
  __device__ void next_chunk(const Parameters& p) {
    if (++chunk_slot == p.chunk_slots) chunk_slot = 0;
  }
};

constexpr uint32_t kEmpty = 8;

__device__ uint32_t inbox_barrier(const Parameters& p, uint32_t shared) {
  return shared + p.barriers + WgmmaTiling::kMaxStages * 16;
}

template <int kTokens, int kWarpgroups>
struct Shape {
  static constexpr WgmmaTiling kTiling = {kTokens, kWarpgroups};
  static constexpr int kRows = kTiling.rows(), kWarps = 4 * kWarpgroups;
  static constexpr int kStageK = kTiling.stage_k(), kParts = kTiling.stages_per_chunk();
  static constexpr int kStageBytes = kTiling.x_stage_bytes(), kBoxBytes = kTokens * kLineBytes;
  static constexpr int kChunkBytes = kTiling.chunk_bytes(), kCodeBytes = kRows * kChunkCodeBytes;
  static constexpr int kSums = kTokens / 2;

  // The producer's warpgroup gives most of its registers to the consumers.
  static constexpr int kProducerRegisters = kWarpgroups == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kWarpgroups == 2 ? 232 : kWarpgroups == 3 ? 160 : 112;

  // MMAs to a commit. Two batches of A operands are alive at a time, so it is fewer where registers are short.
  static constexpr int kBatch = kConsumerRegisters - kSums >= 80 ? 4 : 2;
};

// A chunk's scales where TMA cannot fetch them: four bytes a lane.
template <class S>
__device__ __forceinline__ void copy_scales(const MatmulProblem& problem, Tile tile, uint32_t chunk, uint32_t to) {
  const uint32_t lane = threadIdx.x % 32, pitch = problem.k / 16, byte = chunk * kChunkScaleBytes + lane % 4 * 4;
  const int rows = byte < pitch ? int(problem.n) - tile.first_row : 0;
  const uint32_t first = tile.tokens.group * uint32_t(problem.n) + tile.first_row;
#pragma unroll 1
  for (int row = lane / 4; row < S::kRows; row += 8) {
    copy_async<4>(to + row * kChunkScaleBytes + lane % 4 * 4,
                  problem.block_scales + (uint64_t{first + row} * pitch + byte), row < rows);
  }
}

template <class S>
__device__ __forceinline__ void produce(const Parameters& p, const Schedule& schedule, uint32_t shared) {
  const uint32_t rank = cluster_rank();
  const bool paired = p.tiling.multicast > 1;
  const uint32_t share = paired ? 0 : rank;
  Cursor at;
  schedule.for_each_tile([&](Tile tile) {
    const int first_token = tile.tokens.first * p.terms;
    for (uint32_t chunk = p.first_chunk[share]; chunk < p.first_chunk[share + 1]; ++chunk, at.next_chunk(p)) {
#pragma unroll 1
      for (int part = 0; part < S::kParts; ++part, at.next_stage(p)) {
        const uint32_t full = at.full(p, shared), codes = shared + p.chunk_ring + at.chunk_slot * S::kChunkBytes;
        barrier_wait(full + kEmpty, at.parity ^ 1);
        if (part == 0 && !p.boxed_scales) {
          copy_scales<S>(p.problem, tile, chunk, codes + S::kCodeBytes);
          barrier_await_copies(full);
          __syncwarp();
        }
        if (!elected()) continue;
        barrier_expect(full, S::kStageBytes + (part ? 0 : p.boxed_scales ? S::kChunkBytes : S::kCodeBytes));
        if (part == 0) {
          const int group = tile.tokens.group;
          load_box(codes, p.codes, group, tile.first_row, chunk * kChunkCodeBytes, full);
          if (p.boxed_scales) {
            load_box(codes + S::kCodeBytes, p.block_scales, group, tile.first_row, chunk * kChunkScaleBytes, full);
          }
        }
#pragma unroll
        for (int box = 0; box < S::kStageK / kStepK; ++box) {
          const uint32_t to = shared + at.stage * S::kStageBytes + box * S::kBoxBytes;
          const int byte = 2 * (chunk * kChunkK + part * S::kStageK) + box * kLineBytes;
          if (paired) {
            load_box_for_pair(to + rank * S::kBoxBytes / 2, p.x, 0, first_token + rank * S::kSums, byte, full);
          } else {
            load_box(to, p.x, 0, first_token, byte, full);
          }
        }
      }
    }
  });
}

// Tells the producers that fill this stage that one more warp is done with it.
__device__ __forceinline__ void release(const Parameters& p, uint32_t full) {
  const uint32_t lane = threadIdx.x % 32;
  if (lane < p.tiling.multicast) barrier_arrive_remote(in_block(full + kEmpty, cluster_rank() ^ lane));
}

// Adds this block's share of K to `sums`. Returns with the last stage still to be released: that barrier.
template <class T, class S>
__device__ __forceinline__ uint32_t multiply(const Parameters& p, uint32_t shared, int warp, Cursor& at,
                                             float (&sums)[S::kSums]) {
  using Pair = typename Unpack<T>::Pair;
  const uint32_t lane = threadIdx.x % 32, row = warp * 16 + lane / 4 * 2;
  const uint32_t line = pinned(row * kLineBytes + row % 8 * 16);  // Piece i of row r lies at 16 x (i ^ r % 8).
  const uint32_t scale_line = pinned(S::kCodeBytes + row * kChunkScaleBytes + (SHUFFLE ? lane % 4 * 4 : 0));
  const uint32_t share = p.tiling.multicast > 1 ? 0 : cluster_rank();
  const uint32_t selector = pinned(Unpack<T>::selector(lane % 4));
  uint32_t held = 0;

  uint32_t chunks = p.first_chunk[share + 1] - p.first_chunk[share];
#pragma unroll 1
  do {
    const uint32_t chunk = shared + p.chunk_ring + at.chunk_slot * S::kChunkBytes;
    Pair scales[2][2];  // [row][scales 0 and 2, or 1 and 3, of a step]
    [[maybe_unused]] Pair own[2][2];
#pragma unroll
    for (int part = 0; part < S::kParts; ++part, at.next_stage(p)) {
      const uint32_t full = at.full(p, shared);
      const uint64_t x = swizzled_operand(shared + at.stage * S::kStageBytes);
      if (!held) STAMP(1);
      barrier_wait(full, at.parity);
      if (!held) STAMP(2);
#pragma unroll
      for (int first = 0; first < S::kStageK / 16; first += S::kBatch) {
        const int block = part * S::kStageK / 16 + first;
        uint32_t a[2][2 * S::kBatch];
#pragma unroll
        for (int r = 0; r < 2; ++r) {
#if SHUFFLE
          if (block == 0) {
            const uint32_t bytes = shared_at<uint32_t>(chunk + scale_line + r * kChunkScaleBytes);
            own[r][0] = Unpack<T>::scales(bytes & 0x00FF00FF);
            own[r][1] = Unpack<T>::scales(pick_bytes(bytes, 0, 0x4341));
          }
          if (block % 4 == 0) {
            scales[r][0] = bit_cast<Pair>(__shfl_sync(~0u, bit_cast<uint32_t>(own[r][0]), block / 4, 4));
            scales[r][1] = bit_cast<Pair>(__shfl_sync(~0u, bit_cast<uint32_t>(own[r][1]), block / 4, 4));
          }
#else
          if (block % (VARIANT >= 2 ? 16 : 4) == 0) {
            const uint32_t bytes = shared_at<uint32_t>(chunk + scale_line + r * kChunkScaleBytes + block);
            scales[r][0] = Unpack<T>::scales(bytes & 0x00FF00FF);
            scales[r][1] = Unpack<T>::scales(pick_bytes(bytes, 0, 0x4341));
          }
#endif
#pragma unroll
          for (int b = 0; b < S::kBatch; b += 2) {
            const uint4 words = shared_at<uint4>(chunk + r * kLineBytes + (line ^ ((block + b) / 2 ^ r) * 16));
            uint32_t codes[4];
            Unpack<T>::adjacent(words, selector, codes);
#pragma unroll
            for (int i = 0; i < 4; ++i) {
              a[r][2 * b + i] = VARIANT == 3 ? codes[i] : times_scale(codes[i], scales[r][i / 2], (block + b) / 2 % 2);
            }
          }
        }
        wgmma_fence();
#pragma unroll
        for (int b = 0; b < S::kBatch; ++b) {
          const int byte = (first + b) / 4 * S::kBoxBytes + (first + b) % 4 * 32;
          wgmma<T>(sums, {a[0][2 * b], a[1][2 * b], a[0][2 * b + 1], a[1][2 * b + 1]}, x + byte / 16);
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (first == 0 && (part || held)) release(p, held);  // The stage before has now been read.
      }
      held = full;
    }
    at.next_chunk(p);
  } while (--chunks);
  return held;
}

// Writes fragments of a warp's sums: rows 2g and 2g + 1, for tokens 2t and 2t + 1 of the fragment's 8. The eight
// lanes that share a token write a whole 32-byte sector together.
template <class T>
class Writer {
 public:
  // `warp` is whose rows these are.
  __device__ Writer(const Parameters& p, Tile tile, int warp)
      : p_(p), tokens_(tile.tokens), column_(tile.first_row + warp * 16 + threadIdx.x % 32 / 4 * 2),
        loads_{{p.problem, tokens_.group, column_}, {p.problem, tokens_.group, column_ + 1}} {}

  // Calls source(i) for i = first, first + stride, ... below `end`, and writes the fragments that it returns.
  template <int kUnroll, class Source>
  __device__ __forceinline__ void write(int first, int stride, int end, Source source) const {
    const MatmulProblem& problem = p_.problem;
    const uint32_t n = problem.n, t = threadIdx.x % 4;
    if (column_ >= n) return;
    const Affine even = loads_[0].get(problem), odd = loads_[1].get(problem);
    constexpr float kUnit = Unpack<T>::kUnit;
    constexpr DType kType = std::is_same_v<T, __half> ? DType::kF16 : DType::kBF16;
    const uint64_t origin = uint64_t(tokens_.first) * n + column_;

    if (p_.terms == 1 && problem.y_type == kType && n % 2 == 0) {
      uint32_t* const y = static_cast<uint32_t*>(problem.y) + origin / 2 + uint64_t{t} * n;
      const int count = tokens_.count - 2 * t;
#pragma unroll kUnroll
      for (int i = first; i < end; i += stride) {
        const float4 v = source(i);
#ifdef NO_STORE
        if (v.x + v.y + v.z + v.w != 1.2345f) continue;
#endif
        if (8 * i < count) y[uint64_t{n / 2} * (8 * i)] = round_pair(kType, even(v.x * kUnit), odd(v.z * kUnit));
        if (8 * i + 1 < count) y[uint64_t{n / 2} * (8 * i + 1)] = round_pair(kType, even(v.y * kUnit), odd(v.w * kUnit));
      }
      return;
    }
    auto store = [&](int token, float left, float right) {
      if (token >= tokens_.count) return;
      store_result(problem, origin + uint64_t(token) * n, even(left * kUnit));
      if (column_ + 1 < n) store_result(problem, origin + uint64_t(token) * n + 1, odd(right * kUnit));
    };
#ifndef DENSE_ONLY
#pragma unroll kUnroll
    for (int i = first; i < end; i += stride) {
      const float4 v = source(i);
      const bool summed = p_.terms == 2;
      store(summed ? 4 * i + t : 8 * i + 2 * t, summed ? v.x + v.y : v.x, summed ? v.z + v.w : v.z);
      if (!summed) store(8 * i + 2 * t + 1, v.y, v.w);
    }
#endif
  }

 private:
  const Parameters& p_;
  const TokenTile tokens_;
  const int column_;
  const AffineLoad loads_[2];
};

template <class T, class S>
__device__ __forceinline__ void consume(const Parameters& p, const Schedule& schedule, uint32_t shared, int warp) {
  Cursor at;
  schedule.for_each_tile([&](Tile tile) {
    // With split K, warp w's rows go to block w % split, where `split` warps share the fragments.
    const int split = p.tiling.split, rank = cluster_rank();
    const int owner = split > 1 ? warp % split : 0, team = warp - owner, source = split > 1 ? team + rank : warp;
    prefetch_affine(p.problem, tile.tokens.group, tile.first_row + source * 16 + threadIdx.x % 16);

    float sums[S::kSums] = {};
    fence_sums(sums);
    const uint32_t held = multiply<T, S>(p, shared, warp, at, sums);
    STAMP(3);
    const Writer<T> writer(p, tile, source);
    wgmma_wait<0>();
    fence_sums(sums);
    auto fragment = [&](int i) { return float4{sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]}; };
    constexpr int kFragments = S::kSums / 4, kFragmentBytes = 512;
    if (split == 1) {
      release(p, held);
      writer.template write<kFragments>(0, 1, kFragments, fragment);
      return;
    }

    // The rings become the inbox, [team][sending block][fragment], once no block reads its own any more.
    const int fragments = ceil_div<uint32_t>(tile.tokens.count * p.terms, 8);
    const uint32_t inbox = shared + team * kFragments * kFragmentBytes + threadIdx.x % 32 * 16;
    const uint32_t barrier = inbox_barrier(p, shared);
    cluster_arrive();
    if (threadIdx.x == 0) {
      barrier_expect(barrier, ceil_div(S::kWarps - rank, split) * split * fragments * kFragmentBytes);
    }
    const uint32_t to = in_block(inbox + rank * kFragments * kFragmentBytes, owner), arrival = in_block(barrier, owner);
    cluster_wait();
    STAMP(4);
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      if (i < fragments) send(to + i * kFragmentBytes, fragment(i), arrival);
    }
    barrier_wait<Scope::kCluster>(barrier, 0);
    STAMP(5);
    if (source >= S::kWarps) return;
    writer.template write<2>(owner, min(split, S::kWarps - team), fragments, [&](int i) {
      float4 sum = {};
#pragma unroll
      for (int from = 0; from < WgmmaTiling::kMaxSplit; ++from) {
        if (from >= split) break;
        const float4 term = shared_at<float4>(inbox + (from * kFragments + i) * kFragmentBytes);
        sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
      }
      return sum;
    });
  });
}

template <class T, int kTokens, int kWarpgroups>
__global__ void __launch_bounds__(128 * (kWarpgroups + 1), 1) nvfp4_wgmma(const __grid_constant__ Parameters p) {
  using S = Shape<kTokens, kWarpgroups>;
  extern __shared__ __align__(WgmmaTiling::kAlignment) uint8_t memory[];
  const uint32_t shared = shared_address(memory);
  const int warp = warp_index();
  const bool paired = p.tiling.multicast > 1;
  STAMP(0);

  if (warp == S::kWarps) {
    const uint32_t lane = threadIdx.x % 32;
    if (lane < 2 + p.boxed_scales) prefetch_tensor_map((&p.x)[lane]);
    // The last `full` barrier is the inbox's.
    if (lane <= 2 * WgmmaTiling::kMaxStages) {
      barrier_init(shared + p.barriers + lane * 8, lane % 2 ? S::kWarps * p.tiling.multicast : 1);
    }
    publish_barriers();
  }
  const Schedule schedule(p, reinterpret_cast<int*>(memory + p.group_table));
  __syncthreads();
  if (paired) cluster_arrive(), cluster_wait();

  if (warp >= S::kWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(S::kProducerRegisters));
    if (warp == S::kWarps) produce<S>(p, schedule, shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(S::kConsumerRegisters));
    consume<T, S>(p, schedule, shared, warp);
    STAMP(6);
    if (paired) cluster_arrive(), cluster_wait();  // The other block's releases must find this one still here.
  }
}

template <class T>
auto kernel_for(const WgmmaTiling& tiling) -> void (*)(Parameters) {
#define NVFP4_MATCH(TOKENS, WARPGROUPS) \
  if (tiling.tokens == TOKENS && tiling.warpgroups == WARPGROUPS) return nvfp4_wgmma<T, TOKENS, WARPGROUPS>;
  NVFP4_WGMMA_TILES(NVFP4_MATCH)
#undef NVFP4_MATCH
  return nullptr;
}

}  // namespace

cudaError_t launch_wgmma(const MatmulProblem& problem, const WgmmaTiling& tiling, cudaStream_t stream) {
  const int groups = problem.group_sizes ? problem.groups : 0, stages = tiling.stages(groups);
  Parameters p = {};
  p.problem = problem;
  p.tiling = tiling;
  p.terms = problem.x_type == DType::kF32 ? 2 : 1;
  p.tile_tokens = tiling.tokens / p.terms;
  p.dense_token_tiles = ceil_div<int64_t>(problem.m, p.tile_tokens);
  p.row_tiles = ceil_div<int64_t>(problem.n, tiling.rows() * tiling.multicast);
  p.stages = stages;
  p.chunk_slots = tiling.chunk_slots(stages);
  p.chunk_ring = stages * tiling.x_stage_bytes();
  p.barriers = tiling.ring_bytes(stages);
  p.group_table = p.barriers + WgmmaTiling::kBarrierBytes;
  for (int rank = 0; rank <= tiling.split; ++rank) {
    p.first_chunk[rank] = rank * ceil_div<int64_t>(problem.k, kChunkK) / tiling.split;
  }
  p.boxed_scales = problem.k % kChunkK == 0;

  const Boxes x = {problem.x, 1, problem.m * p.terms, problem.k * 2, tiling.tokens / tiling.multicast, kLineBytes};
  const Boxes codes = {problem.codes, problem.groups, problem.n, problem.k / 2, tiling.rows(), kChunkCodeBytes};
  const Boxes scales = {problem.block_scales, problem.groups, problem.n, problem.k / 16, tiling.rows(), kChunkScaleBytes};
  if (auto status = make_tensor_map(x, &p.x)) return status;
  if (auto status = make_tensor_map(codes, &p.codes)) return status;
  if (p.boxed_scales) {
    if (auto status = make_tensor_map(scales, &p.block_scales)) return status;
  }

#ifdef DENSE_ONLY
  const auto kernel = kernel_for<ELEMENT>(tiling);
#else
  const auto kernel = problem.x_type == DType::kF16 ? kernel_for<__half>(tiling) : kernel_for<__nv_bfloat16>(tiling);
#endif
  const Grid grid = {tiling.clusters, tiling.split * tiling.multicast, 128 * (tiling.warpgroups + 1),
                     tiling.shared_bytes(stages, groups)};
  return launch_clusters(kernel, grid, stream, p);
}

}  // namespace nvfp4
