// y = x * dequantize(w)^T + bias for few rows of x, on mma.sync (SM80 and later), dense or grouped.
//
// Weights are the MMA's A operand and tokens its columns. The time goes to reading the weights once, so no
// warp waits for another until the sums are due.
//
//   who       owns
//   cluster   an even share of the tiles (16 weight rows x `tokens` rows of x), which it takes in passes
//   warp      every (split x k_warps)-th chunk of 256 columns, in every (warps / k_warps)-th tile of the pass
//   lane      see mma_operands.cuh
//
// A warp holds its chunk of x in registers while it walks the tiles, so x is read once a pass. It has one
// chunk of weights on its way at a time: more only delays the first, and the other warps fill the wait. Sums
// go to the warp's own cells in shared memory, and are added in a fixed order at the end of the pass.
//
// A small product spends as long around the main loop as in it. So the host derives whatever it can, the
// launch's dimensions spare the kernel its divisions, and nothing comes before the first request that can
// come after it:
//
//   threadIdx   lane, warp along K, warp along the tiles
//   blockIdx    rank in the cluster (and, if dense, the tile of tokens), cluster
#include "kernels/cluster_sm90.cuh"
#include "kernels/epilogue.cuh"
#include "kernels/launch.cuh"
#include "kernels/mma_operands.cuh"
#include "kernels/ptx_sm80.cuh"
#include "kernels/tensor_core.h"
#include "kernels/token_tiles.cuh"

namespace nvfp4 {
namespace {

constexpr int kTileRows = MmaTiling::kTileRows;

// How tiles are dealt to the clusters.
struct Share {
  uint32_t each, extra;
  constexpr Share(uint32_t tiles, uint32_t clusters) : each(tiles / clusters), extra(tiles % clusters) {}
  constexpr uint32_t begin(uint32_t cluster) const {
    return cluster * each + (cluster < extra ? cluster : extra);
  }
};

// Each 64 bytes of these cost the first warp that reads them a cache miss, so they are in the order of use.
struct Parameters {
  Share dense_share;
  uint32_t paired, block_columns;
  uint32_t last_row, code_pitch, scale_pitch, tokens, pass_tiles;
  MatmulProblem problem;
  uint32_t warps, k_warps;
  uint32_t row_tiles, row_stride, column_stride;  // Strides are from one of a warp's own to the next.
  uint32_t pairs_log2, pair_bytes, tile_bytes;
  uint32_t partials, inbox, affines, barrier, group_table;  // In shared memory, after the buffers of x.

  Parameters(const MatmulProblem& p, const MmaTiling& t)
      : dense_share(ceil_div<int64_t>(p.n, kTileRows), t.clusters),
        paired(t.split > 1),
        block_columns(t.k_warps * kChunkK),
        last_row(p.n - 1),
        code_pitch(p.k / 2),
        scale_pitch(p.k / 16),
        tokens(t.tokens),
        pass_tiles(t.pass_tiles),
        problem(p),
        warps(t.warps),
        k_warps(t.k_warps),
        row_tiles(ceil_div<int64_t>(p.n, kTileRows)),
        row_stride(t.warps / t.k_warps * kTileRows),
        column_stride(t.split * block_columns),
        pairs_log2(__builtin_ctz(t.tokens / 2)),
        pair_bytes(t.k_warps * MmaTiling::kCellBytes),
        tile_bytes(pair_bytes << pairs_log2),
        partials(t.buffer_bytes(p.x_type)),
        inbox(partials + t.partial_bytes()),
        affines(inbox + t.inbox_bytes()),
        barrier(affines + t.affine_bytes()),
        group_table(barrier + t.kBarrierBytes) {}
};

// Consecutive tiles that meet the same tokens.
struct Pass {
  TokenTile tokens;
  uint32_t first_row, rows;
};

// Cuts a cluster's share into passes.
template <bool kGrouped>
class Schedule {
 public:
  __device__ Schedule(const Parameters& p, uint2* group_table)
      : p_(p), token_tiles_(p.problem, kGrouped, p.tokens, group_table) {
    const Share share = kGrouped ? Share(token_tiles_.size() * p.row_tiles, gridDim.y) : p.dense_share;
    const uint32_t begin = share.begin(blockIdx.y);
    left_ = share.each + (blockIdx.y < share.extra);
    token_tile_ = kGrouped ? begin / p.row_tiles : blockIdx.x >> p.paired;
    row_tile_ = kGrouped ? begin % p.row_tiles : begin;
  }

  __device__ bool done() const { return !left_; }

  __device__ Pass next() {
    const uint32_t tiles = min(kGrouped ? min(left_, p_.row_tiles - row_tile_) : left_, p_.pass_tiles);
    const Pass pass = {token_tiles_[token_tile_], row_tile_ * kTileRows, tiles * kTileRows};
    left_ -= tiles, row_tile_ += tiles;
    if (kGrouped && row_tile_ == p_.row_tiles) row_tile_ = 0, ++token_tile_;
    return pass;
  }

 private:
  const Parameters& p_;
  const TokenTiles token_tiles_;
  uint32_t left_, token_tile_, row_tile_;
};

// Sums are kept as cells of 32 floats, at [tile][pair][k_warp]: a tile's 16 rows for a pair of tokens. Lane
// g,t writes the float4 at g ^ 2t in the cell of pair t, so neither that nor reading a whole cell meets a
// bank twice.
constexpr int kCellBytes = MmaTiling::kCellBytes;

// One warp's part of a pass.
template <class X, int kTokenTiles>
class Worker {
  using Chunk = Activations<X, kTokenTiles>;

 public:
  __device__ Worker(const Parameters& p, uint32_t shared) : p_(p), shared_(shared) {}

  // Sends for the first chunk: x first, since answers come in order. A warp with no tile or no chunk of its
  // own reads nothing.
  __device__ __forceinline__ void start(const Pass& pass) {
    const uint32_t lane = threadIdx.x, column = first_column() + lane % 4 * kLaneK;
    const uint64_t block =
        uint64_t{pass.tokens.group * uint32_t(p_.problem.n)} * p_.scale_pitch + column / 16;
    const bool busy = threadIdx.z * kTileRows < pass.rows && first_column() < uint32_t(p_.problem.k);
    if (busy) Chunk::request(buffer(), p_.problem, pass.tokens, first_column(), lane);
    codes_ = p_.problem.codes + block * 8;
    scales_ = p_.problem.block_scales + block;
    columns_ = busy ? int(p_.problem.k) - int(column) : 0;
    first_row_ = pass.first_row + threadIdx.z * kTileRows + lane / 4 * 2;
    weights_ = {};
    request(first_row_);
  }

  // Fills the warp's cells. With no chunk of its own, they are zeros.
  __device__ __forceinline__ void run(const Pass& pass) {
    if (threadIdx.z * kTileRows >= pass.rows) return;
    const uint32_t lane = threadIdx.x, end_row = pinned(pass.first_row + pass.rows);
    const uint32_t first_sums =
        pinned(shared_ + p_.partials + threadIdx.z * p_.tile_bytes + lane % 4 * p_.pair_bytes +
               threadIdx.y * kCellBytes + (lane / 4 ^ lane % 4 * 2) * 16);
    const bool has_cell = kTokenTiles > 1 || lane % 4 * 2 < p_.tokens;
    auto keep = [&](uint32_t kept, const float4(&sums)[kTokenTiles]) {
      if (!has_cell) return;
#pragma unroll
      for (int i = 0; i < kTokenTiles; ++i) shared_at<float4>(kept + 4 * i * p_.pair_bytes) = sums[i];
    };
    uint32_t column = first_column();
    if (column >= uint32_t(p_.problem.k)) {
#pragma unroll 1
      for (uint32_t row = first_row_, kept = first_sums; row < end_row; row += p_.row_stride) {
        keep(kept, {});
        kept += blockDim.z * p_.tile_bytes;
      }
      return;
    }

    bool resumes = false, more;
    do {
      Chunk x;
      x.receive(buffer(), kTokenTiles > 1 ? 8 : p_.tokens, lane);
      more = (column += p_.column_stride) < uint32_t(p_.problem.k);
      if (more) Chunk::request(buffer(), p_.problem, pass.tokens, column, lane);

      uint32_t kept = first_sums, row = first_row_;
      bool last;
#pragma unroll 1
      do {
        float4 sums[kTokenTiles] = {};
        if (resumes) {
#pragma unroll
          for (int i = 0; i < kTokenTiles; ++i) sums[i] = shared_at<float4>(kept + 4 * i * p_.pair_bytes);
        }
        if ((last = (row += p_.row_stride) >= end_row)) {
          row = first_row_;
          columns_ -= p_.column_stride, codes_ += p_.column_stride / 2, scales_ += p_.column_stride / 16;
        }
        multiply(weights_, x, sums);
        request(row);
        keep(kept, sums);
        kept += blockDim.z * p_.tile_bytes;
      } while (!last);
      resumes = has_cell;
    } while (more);
  }

 private:
  __device__ uint32_t first_column() const {
    return (blockIdx.x & p_.paired) * p_.block_columns + threadIdx.y * kChunkK;
  }
  __device__ uint32_t buffer() const {
    return shared_ + (threadIdx.z * blockDim.y + threadIdx.y) * p_.tokens * Chunk::kRowBytes;
  }
  __device__ __forceinline__ void request(uint32_t row) {
    weights_.request(codes_, scales_, columns_, row, p_.last_row, p_.code_pitch, p_.scale_pitch);
  }

  const Parameters& p_;
  const uint32_t shared_;
  Weights weights_;
  const uint8_t *codes_, *scales_;
  uint32_t first_row_;
  int columns_;
};

// Adds one row's pair of sums over `count` consecutive cells, a power of two up to kMost.
template <int kMost>
__device__ __forceinline__ float2 add_cells(uint32_t first, int count) {
  if constexpr (kMost == 1) {
    return shared_at<float2>(first);
  } else {
    if (count < kMost) return add_cells<kMost / 2>(first, count);
    constexpr int kHalf = kMost / 2;
    return add_cells<kHalf>(first, kHalf) + add_cells<kHalf>(first + kHalf * kCellBytes, kHalf);
  }
}

// Adds up the warps' cells, then the blocks', and writes y. Half a warp takes a cell at a time.
template <class T>
__device__ __forceinline__ void finish_pass(const Parameters& p, const Pass& pass, uint32_t shared) {
  const uint32_t slot = threadIdx.x % 16, team = thread_index() / 16, teams = 2 * p.warps;
  const uint32_t cells = pass.rows / kTileRows << p.pairs_log2;
  auto store = [&](uint32_t cell, float2 sums) {
    const uint32_t tile = cell >> p.pairs_log2, pair = cell - (tile << p.pairs_log2);
    const uint32_t row = tile * kTileRows + (slot ^ pair % 4 * 4), n = p.problem.n,
                   column = pass.first_row + row;
    const Affine affine = shared_at<Affine>(shared + p.affines + row * sizeof(Affine));
    const int left = column < n ? pass.tokens.count - int(2 * pair) : 0;
    const uint64_t index = uint64_t{pass.tokens.first + 2 * pair} * n + column;
    store_results(p.problem, index, n, left, affine(sums.x * Unpack<T>::kUnit),
                  affine(sums.y * Unpack<T>::kUnit));
  };
  auto own_sum = [&](uint32_t cell) {
    return add_cells<16>(shared + p.partials + cell * p.pair_bytes + slot * 8, p.k_warps);
  };
  if (!p.paired) {
#pragma unroll 1
    for (uint32_t cell = team; cell < cells; cell += teams) store(cell, own_sum(cell));
    return;
  }

  // Cell c goes to block c % 2, whose inbox has a place for it from both.
  const uint32_t inbox = shared + p.inbox + slot * 8, barrier = shared + p.barrier, rank = blockIdx.x % 2;
  cluster_wait();
#pragma unroll 1
  for (uint32_t cell = team; cell < cells; cell += teams) {
    const uint32_t owner = cell % 2;
    send(in_block(inbox + (cell - owner + rank) * kCellBytes, owner), own_sum(cell),
         in_block(barrier, owner));
  }
  if (thread_index() == 0) barrier_expect(barrier, (cells + 1 - rank) / 2 * 2 * kCellBytes);
  barrier_wait<Scope::kCluster>(barrier, 0);
#pragma unroll 1
  for (uint32_t first = 2 * team; first + rank < cells; first += 2 * teams) {
    store(first + rank, add_cells<2>(inbox + first * kCellBytes, 2));
  }
}

template <class X, int kTokenTiles>
constexpr int kMaxThreads =
    32 * MmaTiling::resident_warps(8 * kTokenTiles, sizeof(X) == 4 ? DType::kF32 : DType::kBF16);

template <class X, int kTokenTiles, bool kGrouped>
__global__ void __launch_bounds__(kMaxThreads<X, kTokenTiles>, 1)
    nvfp4_mma(const __grid_constant__ Parameters p) {
  extern __shared__ __align__(128) uint8_t memory[];
  const uint32_t shared = shared_address(memory);
  Schedule<kGrouped> schedule(p, reinterpret_cast<uint2*>(memory + p.group_table));
  if (kGrouped && schedule.done()) return;

  Worker<X, kTokenTiles> worker(p, shared);
  Pass pass = schedule.next();
  worker.start(pass);
  if (!kGrouped && p.paired) {
    if (thread_index() == 0) barrier_init(shared + p.barrier, 1), publish_barriers();
    cluster_arrive();
  }
  while (true) {
    if (const uint32_t row = thread_index(); row < pass.rows) {
      shared_at<Affine>(shared + p.affines + row * sizeof(Affine)) =
          AffineLoad(p.problem, pass.tokens.group, pass.first_row + row).get(p.problem);
    }
    worker.run(pass);
    const Pass finished = pass;
    const bool done = schedule.done();
    if (!done) worker.start(pass = schedule.next());
    __syncthreads();
    finish_pass<typename Activations<X, kTokenTiles>::Operand>(p, finished, shared);
    if (done) return;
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
  const unsigned token_tiles = grouped ? 1 : ceil_div<int64_t>(problem.m, tiling.tokens);
  const Grid grid = {dim3(token_tiles * tiling.split, tiling.clusters), tiling.split,
                     dim3(32, tiling.k_warps, tiling.warps / tiling.k_warps),
                     tiling.shared_bytes(problem.x_type, grouped ? problem.groups : 0)};
  const auto kernel = grouped ? kernel_for<true>(problem.x_type, tiling.tokens)
                              : kernel_for<false>(problem.x_type, tiling.tokens);
  return launch_clusters(kernel, grid, stream, Parameters(problem, tiling));
}

}  // namespace nvfp4
