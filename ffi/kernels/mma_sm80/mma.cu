// y = epilogue(x * w^T) for small M, on mma.sync (SM80 and later), dense or grouped.
//
// The weights are the MMA's A operand and x is B, so M lies along the instruction's narrow side. The time
// goes to reading the weights once, so no warp waits for another until the reduction.
//
//   who       owns
//   cluster   an even share of the tiles (tile_m x 16 of y), which it takes in passes
//   warp      every (split_k x k_warps)-th chunk of 256 k, in every (warps / k_warps)-th tile of the pass
//   lane      see operands.cuh
//
// A warp holds its chunk of x in registers while it walks the tiles, so x is read once a pass. It has one
// chunk of weights in flight: more only delays the first, and the other warps hide the latency. It keeps its
// partial sums in shared memory, and they are reduced in a fixed order at the end of the pass.
//
// A small product spends as long around the main loop as in it. So the host derives whatever it can, the
// launch's dimensions spare the kernel its divisions, and the first loads are issued before anything else:
//
//   threadIdx   lane, warp along K, warp along N
//   blockIdx    rank in the cluster (and, if dense, the tile of M), cluster
//
// Where an operand is not aligned, a second form of the kernel loads it in narrower pieces. It does the same
// arithmetic, and so gives the same bits.
#include "kernels/common/launch.cuh"
#include "kernels/mma_sm80/operands.cuh"
#include "kernels/mma_sm80/schedule.cuh"
#include "kernels/ptx/cluster_sm90.cuh"
#include "kernels/ptx/sm80.cuh"

namespace nvfp4 {
namespace mma {
namespace {

// One warp's part of a pass.
//
// A partial is 32 floats: a tile's 16 n for a pair of m. They lie in shared memory as [tile][pair][k_warp].
// Lane g,t writes the float4 at g ^ 2t in the partial of pair t, so that neither this nor reading a whole
// partial has a bank conflict.
template <class X, int kFragments, bool kAligned>
class Mainloop {
  using Chunk = XChunk<X, kFragments>;

 public:
  __device__ Mainloop(const Parameters& p, uint32_t shared) : p_(p), shared_(shared) {}

  // Issues the first loads, x before the weights, because they complete in order. A warp with no tile or no
  // chunk of its own loads nothing.
  __device__ __forceinline__ void prologue(const Pass& pass) {
    const uint32_t lane = threadIdx.x, lane_k = first_k() + lane % 4 * kLaneK;
    const uint64_t block = uint64_t{pass.m.group * uint32_t(p_.problem.n)} * p_.scale_pitch + lane_k / 16;
    const bool busy = threadIdx.z * kTileN < pass.n_size && first_k() < uint32_t(p_.problem.k);
    if (busy) Chunk::template copy<kAligned>(x_buffer(), p_.problem, pass.m, first_k(), lane);
    codes_ = p_.problem.codes + block * 8;
    scales_ = p_.problem.block_scales + block;
    k_left_ = busy ? int(p_.problem.k) - int(lane_k) : 0;
    first_n_ = pass.n_begin + threadIdx.z * kTileN + lane / 4 * 2;
    weights_ = {};
    load_weights(first_n_);
  }

  // Fills the warp's partials. With no chunk of its own, they are zeros.
  __device__ __forceinline__ void run(const Pass& pass) {
    if (threadIdx.z * kTileN >= pass.n_size) return;
    const uint32_t lane = threadIdx.x, n_end = opaque(pass.n_begin + pass.n_size);
    const uint32_t first_partial =
        opaque(shared_ + p_.warp_partials + threadIdx.z * p_.tile_bytes + lane % 4 * p_.m_pair_bytes +
               threadIdx.y * kPartialBytes + (lane / 4 ^ lane % 4 * 2) * 16);
    const bool has_partial = kFragments > 1 || lane % 4 * 2 < p_.tile_m;
    auto store = [&](uint32_t partial, const float4(&accumulators)[kFragments]) {
      if (!has_partial) return;
#pragma unroll
      for (int i = 0; i < kFragments; ++i)
        shared_at<float4>(partial + 4 * i * p_.m_pair_bytes) = accumulators[i];
    };
    uint32_t k = first_k();
    if (k >= uint32_t(p_.problem.k)) {
#pragma unroll 1
      for (uint32_t n = first_n_, partial = first_partial; n < n_end; n += p_.n_stride) {
        store(partial, {});
        partial += blockDim.z * p_.tile_bytes;
      }
      return;
    }

    bool accumulates = false, more;
    do {
      Chunk x;
      x.read(x_buffer(), kFragments > 1 ? 8 : p_.tile_m, lane);
      more = (k += p_.k_stride) < uint32_t(p_.problem.k);
      if (more) Chunk::template copy<kAligned>(x_buffer(), p_.problem, pass.m, k, lane);

      uint32_t partial = first_partial, n = first_n_;
      bool last;
#pragma unroll 1
      do {
        float4 accumulators[kFragments] = {};
        if (accumulates) {
#pragma unroll
          for (int i = 0; i < kFragments; ++i)
            accumulators[i] = shared_at<float4>(partial + 4 * i * p_.m_pair_bytes);
        }
        if ((last = (n += p_.n_stride) >= n_end)) {
          n = first_n_;
          k_left_ -= p_.k_stride, codes_ += p_.k_stride / 2, scales_ += p_.k_stride / 16;
        }
        multiply(weights_, x, accumulators);
        load_weights(n);
        store(partial, accumulators);
        partial += blockDim.z * p_.tile_bytes;
      } while (!last);
      accumulates = has_partial;
    } while (more);
  }

 private:
  __device__ uint32_t first_k() const {
    return (blockIdx.x & p_.splits_k) * p_.block_k + threadIdx.y * kChunkK;
  }
  __device__ uint32_t x_buffer() const {
    return shared_ + (threadIdx.z * blockDim.y + threadIdx.y) * p_.tile_m * Chunk::kRowBytes;
  }
  __device__ __forceinline__ void load_weights(uint32_t n) {
    weights_.load<kAligned>(codes_, scales_, k_left_, n, p_.last_n, p_.code_pitch, p_.scale_pitch);
  }

  const Parameters& p_;
  const uint32_t shared_;
  WeightChunk weights_;
  const uint8_t *codes_, *scales_;
  uint32_t first_n_;
  int k_left_;
};

// Adds one n's two values over `count` consecutive partials, a power of two up to kMost.
template <int kMost>
__device__ __forceinline__ float2 add_partials(uint32_t first, int count) {
  if constexpr (kMost == 1) {
    return shared_at<float2>(first);
  } else {
    if (count < kMost) return add_partials<kMost / 2>(first, count);
    constexpr int kHalf = kMost / 2;
    return add_partials<kHalf>(first, kHalf) + add_partials<kHalf>(first + kHalf * kPartialBytes, kHalf);
  }
}

// Reduces over the warps, then over the cluster, and stores y. Half a warp takes a partial at a time.
template <class T, bool kAligned>
__device__ __forceinline__ void reduce_and_store(const Parameters& p, const Pass& pass, uint32_t shared) {
  const uint32_t slot = threadIdx.x % 16, half_warp = thread_index() / 16, half_warps = 2 * p.warps;
  const uint32_t partials = pass.n_size / kTileN << p.m_pairs_log2;
  auto store = [&](uint32_t partial, float2 sums) {
    const uint32_t tile = partial >> p.m_pairs_log2, m_pair = partial - (tile << p.m_pairs_log2);
    const uint32_t pass_n = tile * kTileN + (slot ^ m_pair % 4 * 4), n = pass.n_begin + pass_n;
    const uint32_t pitch = p.problem.n;
    const auto column = shared_at<ColumnOperands>(shared + p.columns + pass_n * sizeof(ColumnOperands));
    const int count = n < pitch ? pass.m.size - int(2 * m_pair) : 0;
    const uint64_t offset = uint64_t{pass.m.begin + 2 * m_pair} * pitch + n;
    store_results<kAligned>(p.problem.epilogue, offset, pitch, count, column.apply(sums.x * Unpack<T>::kUnit),
                            column.apply(sums.y * Unpack<T>::kUnit));
  };
  auto block_sum = [&](uint32_t partial) {
    return add_partials<16>(shared + p.warp_partials + partial * p.m_pair_bytes + slot * 8, p.k_warps);
  };
  if (!p.splits_k) {
#pragma unroll 1
    for (uint32_t partial = half_warp; partial < partials; partial += half_warps)
      store(partial, block_sum(partial));
    return;
  }

  // Split-K reduce-scatter across the cluster: both blocks write partial i to block i % 2.
  const uint32_t received = shared + p.block_partials + slot * 8, barrier = shared + p.barrier;
  const uint32_t rank = blockIdx.x % 2;
  cluster_wait();
#pragma unroll 1
  for (uint32_t partial = half_warp; partial < partials; partial += half_warps) {
    const uint32_t owner = partial % 2;
    store_async(map_to_rank(received + (partial - owner + rank) * kPartialBytes, owner), block_sum(partial),
                map_to_rank(barrier, owner));
  }
  if (thread_index() == 0) barrier_expect(barrier, (partials + 1 - rank) / 2 * 2 * kPartialBytes);
  barrier_wait<Scope::kCluster>(barrier, 0);
#pragma unroll 1
  for (uint32_t first = 2 * half_warp; first + rank < partials; first += 2 * half_warps) {
    store(first + rank, add_partials<2>(received + first * kPartialBytes, 2));
  }
}

template <class X, int kFragments>
constexpr int kMaxThreads =
    32 * MmaTiling::resident_warps(8 * kFragments, sizeof(X) == 4 ? DType::kF32 : DType::kBF16);

// kFragments counts the MMA's B fragments, of 8 m each.
template <class X, int kFragments, bool kGrouped, bool kAligned>
__global__ void __launch_bounds__(kMaxThreads<X, kFragments>, 1)
    nvfp4_mma(const __grid_constant__ Parameters p) {
  extern __shared__ __align__(128) uint8_t memory[];
  const uint32_t shared = shared_address(memory);
  // The blocks that launch_mma_in_clusters adds have no tile.
  if (!kAligned && !kGrouped && (blockIdx.x >> p.splits_k) * p.tile_m >= p.problem.m) return;
  Scheduler<kGrouped, kAligned> scheduler(p, reinterpret_cast<uint2*>(memory + p.group_table));
  if (kGrouped && scheduler.done()) return;

  Mainloop<X, kFragments, kAligned> mainloop(p, shared);
  Pass pass = scheduler.next();
  mainloop.prologue(pass);
  if (!kGrouped && p.splits_k) {
    if (thread_index() == 0) barrier_init(shared + p.barrier, 1), fence_barrier_init();
    cluster_arrive();
  }
  while (true) {
    if (const uint32_t i = thread_index(); i < pass.n_size) {
      const Epilogue& epilogue = p.problem.epilogue;
      const int n = pass.n_begin + i;
      shared_at<ColumnOperands>(shared + p.columns + i * sizeof(ColumnOperands)) =
          ColumnLoad<kAligned>(epilogue, pass.m.group * p.problem.n + n, n < p.problem.n).get(epilogue);
    }
    mainloop.run(pass);
    const Pass finished = pass;
    const bool done = scheduler.done();
    if (!done) mainloop.prologue(pass = scheduler.next());
    __syncthreads();
    reduce_and_store<typename XChunk<X, kFragments>::Element, kAligned>(p, finished, shared);
    if (done) return;
    __syncthreads();
  }
}

template <class X, bool kGrouped, bool kAligned>
auto kernel_for(int tile_m) {
  if constexpr (!std::is_same_v<X, float>) {
    if (tile_m > 16) return preloaded<nvfp4_mma<X, 4, kGrouped, kAligned>>();
  }
  return tile_m > 8 ? preloaded<nvfp4_mma<X, 2, kGrouped, kAligned>>()
                    : preloaded<nvfp4_mma<X, 1, kGrouped, kAligned>>();
}

template <bool kAligned>
auto kernel_for(const MatmulProblem& problem, int tile_m) {
  return with_type(problem.x_type, [&](auto element) {
    using X = decltype(element);
    return problem.groups ? kernel_for<X, true, kAligned>(tile_m) : kernel_for<X, false, kAligned>(tile_m);
  });
}

bool has_aligned_operands(const MatmulProblem& p) {
  return is_aligned(p.x, 16) && !p.x_is_split && is_aligned(p.codes, 16) && is_aligned(p.block_scales, 2) &&
         is_aligned(p.group_sizes, 4) && p.epilogue.has_aligned_elements();
}

LaunchShape launch_shape(const MatmulProblem& problem, const MmaTiling& tiling) {
  const unsigned m_tiles = problem.groups ? 1 : ceil_div(problem.m, tiling.tile_m);
  return {dim3(m_tiles * tiling.split_k, tiling.clusters),
          dim3(32, tiling.k_warps, tiling.warps / tiling.k_warps),
          tiling.shared_bytes(problem.x_type, problem.groups), tiling.split_k};
}

}  // namespace
}  // namespace mma

cudaError_t load_mma() { return load_listed_kernels(); }

cudaError_t launch_mma(const MatmulProblem& problem, const MmaTiling& tiling, cudaStream_t stream) {
  using namespace mma;
  const auto kernel = has_aligned_operands(problem) ? kernel_for<true>(problem, tiling.tile_m)
                                                    : kernel_for<false>(problem, tiling.tile_m);
  return launch(kernel, launch_shape(problem, tiling), stream, Parameters(problem, tiling));
}

cudaError_t launch_mma_in_clusters(const MatmulProblem& problem, const MmaTiling& tiling, int cluster_blocks,
                                   cudaStream_t stream) {
  using namespace mma;
  if (tiling.split_k != 1 || (problem.groups && cluster_blocks != 1)) return cudaErrorInvalidValue;
  LaunchShape shape = launch_shape(problem, tiling);
  shape.blocks.x = ceil_div(shape.blocks.x, cluster_blocks) * cluster_blocks;
  shape.cluster_blocks = cluster_blocks;
  return launch(kernel_for</*kAligned=*/false>(problem, tiling.tile_m), shape, stream,
                Parameters(problem, tiling));
}

}  // namespace nvfp4
