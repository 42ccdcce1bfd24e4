// y = x * dequantize(w)^T + bias for few rows of x, on mma.sync (SM80 and later), dense or grouped.
//
// Weights are the MMA's A operand and tokens its columns. The time goes to reading the weights once, so no warp
// waits for another until the sums are due.
//
//   who       owns
//   cluster   an even share of the tiles (16 weight rows x `tokens` rows of x), which it takes in passes
//   warp      every (split x k_warps)-th chunk of 256 columns, in every (warps / k_warps)-th tile of the pass
//   lane g,t  weight rows 2g and 2g + 1, and token g; of every 64 columns, scale block t
//
// A warp holds its chunk of x in registers while it walks the tiles, so x is read once a pass. Its weights come
// through a ring of its own in shared memory, which lets it fetch whole 128-byte lines, several chunks ahead.
// Sums go to the warp's own slots in shared memory, and are added in a fixed order at the end of the pass.
#include <type_traits>

#include "kernels/cluster_sm90.cuh"
#include "kernels/epilogue.cuh"
#include "kernels/launch.cuh"
#include "kernels/ptx_sm80.cuh"
#include "kernels/tensor_core.h"
#include "kernels/token_tiles.cuh"
#include "kernels/unpack.cuh"

namespace nvfp4 {
namespace {

constexpr int kTileRows = MmaTiling::kTileRows;
constexpr int kStageBytes = MmaTiling::kStageBytes;
constexpr int kStages = MmaTiling::kStages;
constexpr int kSteps = kChunkK / kStepK;

// Where a cluster's tiles begin. The host works it out for a dense product: a division delays the first load.
struct Share {
  uint32_t each, extra;
  constexpr Share(uint32_t tiles, uint32_t clusters) : each(tiles / clusters), extra(tiles % clusters) {}
  constexpr uint32_t begin(uint32_t cluster) const { return cluster * each + (cluster < extra ? cluster : extra); }
};

// Every warp runs the code around the main loop, and a small product spends as long there as in the loop. So
// whatever the host can derive, it does.
struct Parameters {
  MatmulProblem problem;
  MmaTiling tiling;
  uint32_t row_tiles, chunks;
  Share dense_share;
  int split_log2, k_warps_log2, pairs_log2;
  int tile_stride, chunk_stride;                         // From one of a warp's own to the next.
  uint32_t code_pitch, scale_pitch;                      // Bytes a row.
  uint32_t partials, inbox, affines, barrier, group_table;  // Offsets in shared memory, after the rings.

  Parameters(const MatmulProblem& p, const MmaTiling& t)
      : problem(p),
        tiling(t),
        row_tiles(ceil_div<int64_t>(p.n, kTileRows)),
        chunks(ceil_div<int64_t>(p.k, kChunkK)),
        dense_share(ceil_div<int64_t>(p.m, t.tokens) * row_tiles, t.clusters),
        split_log2(__builtin_ctz(t.split)),
        k_warps_log2(__builtin_ctz(t.k_warps)),
        pairs_log2(__builtin_ctz(t.tokens / 2)),
        tile_stride(t.warps / t.k_warps),
        chunk_stride(t.split * t.k_warps),
        code_pitch(p.k / 2),
        scale_pitch(p.k / 16),
        partials(t.ring_bytes()),
        inbox(partials + t.partial_bytes()),
        affines(inbox + t.inbox_bytes()),
        barrier(affines + t.affine_bytes()),
        group_table(barrier + t.kBarrierBytes) {}
};

// Consecutive tiles that meet the same tokens.
struct Pass {
  TokenTile tokens;
  int first_row, tiles;
};

// A warp's chunk of x as B fragments, in the order of Unpack::strided. float32 becomes two bfloat16 terms.
template <class X, int kTokenTiles>
struct Activations {
  static constexpr bool kWide = std::is_same_v<X, float>;
  static constexpr int kTerms = kWide ? 2 : 1;
  using Operand = std::conditional_t<kWide, __nv_bfloat16, X>;

  uint32_t pairs[kTokenTiles][2 * kSteps][kTerms][4];  // [..][word of codes][..][values i and i + 4]

  // Lanes past the last token read it again, and steps past K the last step: those meet zeros or are dropped.
  __device__ __forceinline__ void load(const MatmulProblem& problem, TokenTile tokens, uint32_t chunk, uint32_t lane) {
    const uint32_t k = problem.k, column = chunk * kChunkK;
    const uint32_t last_step = k - kStepK - column;
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      const uint32_t token = tokens.first + min(int(tile * 8 + lane / 4), tokens.count - 1);
      const X* row = static_cast<const X*>(problem.x) + (uint64_t{token} * k + (column + lane % 4 * 16));
#pragma unroll
      for (uint32_t step = 0; step < kSteps; ++step) {
        const auto* from = reinterpret_cast<const uint4*>(row + min(step * kStepK, last_step));
#pragma unroll
        for (int i = 0; i < 2 * kTerms; ++i) {
          const uint4 v = __ldg(from + i);
          auto& to = pairs[tile][2 * step + i / kTerms][i % kTerms];
          to[0] = v.x, to[1] = v.y, to[2] = v.z, to[3] = v.w;
        }
      }
    }
  }

  // Apart from `load`, so that more requests can go out before the warp waits for these.
  __device__ __forceinline__ void arrange() {
#pragma unroll
    for (auto& tile : pairs) {
#pragma unroll
      for (auto& word : tile) {
        if constexpr (kWide) {
          auto remainder = [](uint32_t bits) { return __uint_as_float(bits) - __uint_as_float(bits & 0xFFFF0000); };
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const uint32_t a = word[0][i], b = word[1][i];
            word[0][i] = pick_bytes(a, b, 0x7632);
            word[1][i] = round_pair(DType::kBF16, remainder(a), remainder(b));
          }
        } else {
          auto& v = word[0];
          const uint4 a = {v[0], v[1], v[2], v[3]};
          v[0] = pick_bytes(a.x, a.z, 0x5410), v[1] = pick_bytes(a.x, a.z, 0x7632);
          v[2] = pick_bytes(a.y, a.w, 0x5410), v[3] = pick_bytes(a.y, a.w, 0x7632);
        }
      }
    }
  }
};

// A stage holds 16 lines of codes, then 16 x 16 bytes of scales. Within a line, step s of row r lies at
// 32 x (s ^ r / 2 % 4), which spreads the rows that are read together over the banks.
struct Reader {
  uint32_t codes, scales;  // Where row 2g's first block and its scales lie in a stage.
  uint32_t selector;       // Byte t of two words, each followed by its sign, which is zero.
  __device__ explicit Reader(uint32_t lane)
      : codes(pinned(lane / 4 * 2 * kChunkCodeBytes + lane % 16 * 8)),
        scales(pinned(kTileRows * kChunkCodeBytes + lane / 4 * 2 * kChunkScaleBytes)),
        selector(pinned(0xC480 + lane % 4 * 0x1111)) {}
};

template <class X, int kTokenTiles>
__device__ __forceinline__ void multiply_chunk(uint32_t stage, const Reader& reader, const Activations<X, kTokenTiles>& x,
                                               float4 (&sums)[kTokenTiles]) {
  using T = typename Activations<X, kTokenTiles>::Operand;
  typename Unpack<T>::Pair scales[2][kSteps / 2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const uint4 bytes = shared_at<uint4>(stage + reader.scales + r * kChunkScaleBytes);
    scales[r][0] = Unpack<T>::scales(pick_bytes(bytes.x, bytes.y, reader.selector));
    scales[r][1] = Unpack<T>::scales(pick_bytes(bytes.z, bytes.w, reader.selector));
  }
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const uint32_t block = stage + (reader.codes ^ step * 32);
    const uint2 codes[2] = {shared_at<uint2>(block), shared_at<uint2>(block + kChunkCodeBytes)};
#pragma unroll
    for (int word = 0; word < 2; ++word) {
      uint32_t w[2][4];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        Unpack<T>::strided(word ? codes[r].y : codes[r].x, w[r]);
#if VARIANT == 3
        w[r][0] = w[r][2] = codes[r].x, w[r][1] = codes[r].y, w[r][3] = bit_cast<uint32_t>(scales[r][step / 2]);
#elif VARIANT == 2
        if (word == 0 && step % 2 == 0) w[r][0] = times_scale(w[r][0], scales[r][step / 2], step % 2);
#else
#pragma unroll
        for (auto& pair : w[r]) pair = times_scale(pair, scales[r][step / 2], step % 2);
#endif
      }
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
#pragma unroll
        for (int tile = 0; tile < kTokenTiles; ++tile) {
#pragma unroll
          for (const auto& term : x.pairs[tile][2 * step + word]) {
            mma<T>(sums[tile], {w[0][i], w[1][i], w[0][i + 1], w[1][i + 1]}, term[i], term[i + 1]);
          }
        }
      }
    }
  }
}

// Walks a warp's tiles chunk by chunk, ahead of the multiplication, and copies each into a stage. Eight lanes
// take rows 2j + {0, 1, 8, 9}. What lies outside the weight arrives as zeros.
class Fetcher {
 public:
  __device__ Fetcher(const Parameters& p, const Pass& pass, int first_tile, uint32_t chunk, uint32_t lane)
      : p_(p), lane_(lane), first_tile_(first_tile), pass_tiles_(pass.tiles), chunk_(chunk) {
    const uint32_t line = lane / 8 * 2, piece = lane % 8;
    const uint32_t row = pass.first_row + first_tile * kTileRows + line;
    code_slot_ = pinned(line * kChunkCodeBytes + (piece ^ line) * 16);
    scale_slot_ = pinned(kTileRows * kChunkCodeBytes + (line + piece % 2) * kChunkScaleBytes + piece / 2 * 4);
    first_rows_ = int(p.problem.n) - int(row);
    first_block_ = uint64_t{pass.tokens.group * uint32_t(p.problem.n) + row} * p.scale_pitch;
    start_chunk();
  }

  // Commits even when nothing is left, so that the count of pending commits says which stage has landed.
  __device__ __forceinline__ void next(uint32_t stage) {
    if (chunk_ < p_.chunks) {
#pragma unroll
      for (int r : {0, 1, 8, 9}) {
        copy_async<16>(stage + code_slot_ + r * kChunkCodeBytes, codes_ + uint64_t{p_.code_pitch} * r, r < rows_);
      }
#pragma unroll
      for (int r : {0, 8}) {
        copy_async<4>(stage + scale_slot_ + r * kChunkScaleBytes, scales_ + uint64_t{p_.scale_pitch} * r,
                      r + int(lane_ % 2) < rows_);
      }
      const uint32_t row_stride = p_.tile_stride * kTileRows;
      codes_ += uint64_t{p_.code_pitch} * row_stride;
      scales_ += uint64_t{p_.scale_pitch} * row_stride;
      rows_ -= row_stride;
      tile_ += p_.tile_stride;
      if (tile_ >= pass_tiles_) {
        chunk_ += p_.chunk_stride;
        if (chunk_ < p_.chunks) start_chunk();
      }
    }
    commit_copies();
  }

 private:
  __device__ __forceinline__ void start_chunk() {
    const uint32_t block = chunk_ * kChunkScaleBytes + lane_ % 8 / 2 * 4;
    codes_ = p_.problem.codes + (first_block_ + block) * 8 + lane_ % 2 * 16;
    scales_ = p_.problem.block_scales + (first_block_ + block) + lane_ % 2 * p_.scale_pitch;
    rows_ = block < p_.scale_pitch ? first_rows_ : 0;
    tile_ = first_tile_;
  }

  const Parameters& p_;
  const uint32_t lane_;
  const int first_tile_, pass_tiles_;
  uint32_t chunk_, code_slot_, scale_slot_;
  int tile_, rows_, first_rows_;  // rows_: how many the weight has from this lane's first on.
  uint64_t first_block_;
  const uint8_t *codes_, *scales_;
};

// Sums are kept as cells of 32 floats: a tile's 16 rows for a pair of tokens. Lane g,t writes the float4 at
// g ^ 2t in the cell of pair t, so neither that nor reading a whole cell meets a bank twice.
constexpr int kCellBytes = 128;

// One warp's part of a pass: its chunks of its tiles, summed into its cells, at [tile][pair][k_warp].
template <class X, int kTokenTiles>
__device__ __forceinline__ void multiply_pass(const Parameters& p, const Pass& pass, uint32_t shared, int warp,
                                              uint32_t rank) {
  const uint32_t lane = threadIdx.x % 32, k_warp = warp & p.tiling.k_warps - 1;
  const uint32_t first_chunk = (rank << p.k_warps_log2) + k_warp;
  const int first_tile = warp >> p.k_warps_log2;
  if (first_tile >= pass.tiles || first_chunk >= p.chunks) return;

  // Answers come in the order of the requests, so x goes between the first chunk of weights and the rest.
  const uint32_t ring = shared + warp * kStages * kStageBytes;
  Fetcher fetcher(p, pass, first_tile, first_chunk, lane);
  fetcher.next(ring);
  STAMP(1);
  Activations<X, kTokenTiles> x;
  x.load(p.problem, pass.tokens, first_chunk, lane);
#pragma unroll 1
  for (int stage = 1; stage < kStages; ++stage) fetcher.next(ring + stage * kStageBytes);

  STAMP(2);
  const Reader reader(lane);
  const uint32_t pair_bytes = kCellBytes << p.k_warps_log2, tile_bytes = pair_bytes << p.pairs_log2;
  const uint32_t first_sums =
      pinned(shared + p.partials + lane % 4 * pair_bytes + k_warp * kCellBytes + (lane / 4 ^ lane % 4 * 2) * 16);
  const bool has_cell = kTokenTiles > 1 || lane % 4 * 2 < p.tiling.tokens;
  uint32_t stage = ring;
  for (uint32_t chunk = first_chunk;;) {
    x.arrange();
    int tile = first_tile;
#pragma unroll 1
    do {
      const uint32_t kept = first_sums + tile * tile_bytes;
      float4 sums[kTokenTiles] = {};
      if (chunk != first_chunk && has_cell) {
#pragma unroll
        for (int i = 0; i < kTokenTiles; ++i) sums[i] = shared_at<float4>(kept + 4 * i * pair_bytes);
      }
      wait_copies<kStages - 1>();
      if (chunk == first_chunk && tile == first_tile) STAMP(3);
      __syncwarp();
      multiply_chunk(stage, reader, x, sums);
      __syncwarp();
      fetcher.next(stage);
      stage = stage == ring + (kStages - 1) * kStageBytes ? ring : stage + kStageBytes;
      if (has_cell) {
#pragma unroll
        for (int i = 0; i < kTokenTiles; ++i) shared_at<float4>(kept + 4 * i * pair_bytes) = sums[i];
      }
    } while ((tile += p.tile_stride) < pass.tiles);
    if ((chunk += p.chunk_stride) >= p.chunks) break;
    x.load(p.problem, pass.tokens, chunk, lane);
  }
}

// Adds up the warps' cells, then the blocks', and writes y. A warp takes a cell at a time.
template <class T>
__device__ __forceinline__ void finish_pass(const Parameters& p, const Pass& pass, uint32_t shared, int warp,
                                            uint32_t rank) {
  const uint32_t lane = threadIdx.x % 32, cells = pass.tiles << p.pairs_log2, split = p.tiling.split;
  auto store = [&](uint32_t cell, float sum) {
    const uint32_t tile = cell >> p.pairs_log2, pair = cell - (tile << p.pairs_log2);
    const uint32_t row = tile * kTileRows + (lane / 2 ^ pair % 4 * 4), token = pair * 2 + lane % 2;
    const uint32_t n = p.problem.n, column = pass.first_row + row;
    const float value = shared_at<Affine>(shared + p.affines + row * sizeof(Affine))(sum * Unpack<T>::kUnit);
    if (token < pass.tokens.count && column < n) {
      store_result(p.problem, uint64_t{pass.tokens.first + token} * n + column, value);
    }
  };

  const int busy_warps = min(p.tiling.k_warps, int(p.chunks - (rank << p.k_warps_log2)));
  const uint32_t inbox = shared + p.inbox + lane * 4, barrier = shared + p.barrier;
  if (split > 1) cluster_wait();
#pragma unroll 1
  for (uint32_t cell = warp; cell < cells; cell += p.tiling.warps) {
    const uint32_t terms = shared + p.partials + (cell << p.k_warps_log2) * kCellBytes + lane * 4;
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) sum += i < busy_warps ? shared_at<float>(terms + i * kCellBytes) : 0.f;
    if (split == 1) {
      store(cell, sum);
    } else {
      const uint32_t owner = cell & split - 1;
      send(in_block(inbox + (cell - owner + rank) * kCellBytes, owner), sum, in_block(barrier, owner));
    }
  }
  if (split == 1) return;
  if (threadIdx.x == 0) barrier_expect(barrier, (cells + split - 1 - rank & -split) * kCellBytes);
  barrier_wait<Scope::kCluster>(barrier, 0);
#pragma unroll 1
  for (uint32_t first = warp * split; first + rank < cells; first += p.tiling.warps * split) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) sum += i < split ? shared_at<float>(inbox + (first + i) * kCellBytes) : 0.f;
    store(first + rank, sum);
  }
}

template <class X, int kTokenTiles>
constexpr int kMaxThreads = 32 * MmaTiling::max_warps(8 * kTokenTiles, sizeof(X) == 4 ? DType::kF32 : DType::kBF16);

template <class X, int kTokenTiles, bool kGrouped>
__global__ void __launch_bounds__(kMaxThreads<X, kTokenTiles>, 1) nvfp4_mma(const __grid_constant__ Parameters p) {
  extern __shared__ __align__(128) uint8_t memory[];
  STAMP(0);
  const uint32_t shared = shared_address(memory);
  const TokenTiles token_tiles(p.problem, kGrouped, p.tiling.tokens, reinterpret_cast<int*>(memory + p.group_table));

  const Share share = kGrouped ? Share(token_tiles.size() * p.row_tiles, p.tiling.clusters) : p.dense_share;
  const uint32_t cluster = blockIdx.x >> p.split_log2, rank = blockIdx.x & p.tiling.split - 1;
  uint32_t left = share.each + (cluster < share.extra), token_tile = 0, row_tile = share.begin(cluster);
  if (!left) return;
  if (row_tile >= p.row_tiles) token_tile = row_tile / p.row_tiles, row_tile %= p.row_tiles;

  const int warp = warp_index();
#if __CUDA_ARCH__ >= 900
  if (p.tiling.prefetch && threadIdx.x == 0) {
    const uint32_t rows = min(min(left, p.tiling.prefetch) * 16, uint32_t(p.problem.n) - row_tile * 16) >> p.split_log2;
    const uint64_t first = uint64_t(row_tile * 16 + rank * rows) * p.scale_pitch;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(p.problem.block_scales + first), "r"(rows * p.scale_pitch));
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(p.problem.codes + first * 8), "r"(rows * p.code_pitch));
  }
#endif
  if (p.tiling.split > 1) {
    if (threadIdx.x == 0) barrier_init(shared + p.barrier, 1), publish_barriers();
    cluster_arrive();
  }
  while (true) {
    const int tiles = min(min(left, p.row_tiles - row_tile), p.tiling.pass_tiles);
    const Pass pass = {token_tiles[token_tile], int(row_tile * kTileRows), tiles};
    const bool has_row = threadIdx.x < tiles * kTileRows;
    const auto affine = has_row ? AffineLoad(p.problem, pass.tokens.group, pass.first_row + threadIdx.x) : AffineLoad();
    multiply_pass<X, kTokenTiles>(p, pass, shared, warp, rank);
    STAMP(4);
    if (has_row) shared_at<Affine>(shared + p.affines + threadIdx.x * sizeof(Affine)) = affine.get(p.problem);
    __syncthreads();
    STAMP(5);
    finish_pass<typename Activations<X, kTokenTiles>::Operand>(p, pass, shared, warp, rank);
    STAMP(6);
    if (!(left -= tiles)) return;
    if ((row_tile += tiles) == p.row_tiles) row_tile = 0, ++token_tile;
    __syncthreads();
  }
}

template <class X, bool kGrouped>
auto kernel_for(int tokens) {
  if constexpr (!std::is_same_v<X, float>) {
    if (tokens > 16) return nvfp4_mma<X, 4, kGrouped>;
  }
  return tokens > 8 ? nvfp4_mma<X, 2, kGrouped> : nvfp4_mma<X, 1, kGrouped>;
}

template <bool kGrouped>
auto kernel_for(DType x_type, int tokens) {
  if (x_type == DType::kBF16) return kernel_for<__nv_bfloat16, kGrouped>(tokens);
  return x_type == DType::kF16 ? kernel_for<__half, kGrouped>(tokens) : kernel_for<float, kGrouped>(tokens);
}

}  // namespace

cudaError_t launch_mma(const MatmulProblem& problem, const MmaTiling& tiling, cudaStream_t stream) {
  const bool grouped = problem.group_sizes;
  const Grid grid = {tiling.clusters, tiling.split, 32 * tiling.warps, tiling.shared_bytes(grouped ? problem.groups : 0)};
#ifdef DENSE_ONLY
  const auto kernel = kernel_for<false>(problem.x_type, tiling.tokens);
#else
  const auto kernel =
      grouped ? kernel_for<true>(problem.x_type, tiling.tokens) : kernel_for<false>(problem.x_type, tiling.tokens);
#endif
  return launch_clusters(kernel, grid, stream, Parameters(problem, tiling));
}

}  // namespace nvfp4
