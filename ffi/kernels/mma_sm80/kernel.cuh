// y = epilogue(x * w^T) for small M, on mma.sync (SM80 and later), dense or grouped, with every fused form.
//
// The weights are the MMA's A operand and x is B, so M lies along the instruction's narrow side. The time
// goes to reading the weights once, so no warp waits for another until the reduction.
//
//   who       owns
//   cluster   an even share of one result's tiles (tile_m x 16 weight rows), which it takes in passes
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
//   blockIdx    rank in the cluster (and the tile of M if dense, or the row that the block owns), cluster
//
// Where an operand is not aligned, another form of the kernel loads it in narrower pieces. It does the same
// arithmetic, and so gives the same bits.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/mma_sm80/operands.cuh"
#include "kernels/mma_sm80/reduction.cuh"

namespace nvfp4::mma {

// One warp's part of a pass. It leaves the partials that reduction.cuh describes.
template <class C>
class Mainloop {
  using Chunk = XChunk<C>;
  static constexpr int kFragments = C::kFragments;

 public:
  __device__ Mainloop(const Parameters& p, uint32_t shared) : p_(p), shared_(shared) {}

  // Issues the first loads, x before the weights, because they complete in order, unless x has to wait for
  // its indices. A warp with no tile or no chunk of its own loads nothing.
  __device__ __forceinline__ void prologue(const Pass& pass) {
    const uint32_t k = threadIdx.z * kTileN < pass.n_size ? first_k(pass) : p_.k;
    if constexpr (C::kGathers) {
      x_row_ = pass.m.begin + threadIdx.x;
      if (gathers() && threadIdx.x < pass.m.size)
        x_row_ = load_global<int32_t, C::kAligned>(p_.problem.fusion.gather + x_row_);
    }
    if (!gathers() && k < p_.k) copy_x(pass, k);
    cursor_.start(p_, pass.m.group, pass.n_begin + threadIdx.z * kTileN, k);
    weights_ = {};
    if (C::kAligned) cursor_.load(p_, weights_);
    if (gathers() && k < p_.k) {
      x_row_ = min(max(x_row_, 0), p_.problem.fusion.x_rows - 1);
      copy_x(pass, k);
    }
  }

  // Fills the warp's partials. With no chunk of its own, they are zeros.
  __device__ __forceinline__ void run(const Pass& pass) {
    if (threadIdx.z * kTileN >= pass.n_size) return;
    const uint32_t lane = lane_index<C>(), partial_stride = opaque(blockDim.z * p_.tile_bytes);
    const uint32_t lane_partials = shared_ + p_.warp_partials + lane % 4 * p_.m_pair_bytes +
                                   threadIdx.y * kPartialBytes + (lane / 4 ^ lane % 4 * 2) * 16;
    const uint32_t first_partial = opaque(lane_partials + threadIdx.z * p_.tile_bytes);
    const uint32_t partials_end = opaque(lane_partials + pass.n_size / kTileN * p_.tile_bytes);
    const bool has_partial = kFragments > 1 || lane % 4 * 2 < p_.tile_m;
    auto store = [&](uint32_t partial, const float4(&accumulators)[kFragments]) {
      if (!has_partial) return;
#pragma unroll
      for (int i = 0; i < kFragments; ++i)
        shared_at<float4>(partial + 4 * i * p_.m_pair_bytes) = accumulators[i];
    };
    Norm<C> norm(p_, shared_);
    norm.clear();
    uint32_t k = first_k(pass);
    if (k >= p_.k) {
#pragma unroll 1
      for (uint32_t partial = first_partial; partial < partials_end; partial += partial_stride)
        store(partial, {});
      return;
    }

    // After its last tile, the cursor goes back to the first, in the next chunk.
    const uint32_t later_tiles = (pass.n_size / kTileN - 1 - threadIdx.z) >> p_.n_warps_log2;
    const uint32_t wrap = opaque(p_.k_stride / 16 - later_tiles * p_.tile_stride);
    bool accumulates = false, more;
    do {
      Chunk x;
      x.read(x_buffer(), kFragments > 1 ? 8 : p_.tile_m, pass.m.size, norm);
      more = (k += p_.k_stride) < p_.k;
      if (more) copy_x(pass, k);

      uint32_t partial = first_partial;
      bool last;
#pragma unroll 1
      do {
        float4 accumulators[kFragments] = {};
        if (accumulates) {
#pragma unroll
          for (int i = 0; i < kFragments; ++i)
            accumulators[i] = shared_at<float4>(partial + 4 * i * p_.m_pair_bytes);
          norm.template rescale</*kAfter=*/false>(accumulators);
        }
        // Unaligned loads wait for their data, so nothing is gained by holding it in registers meanwhile.
        if (!C::kAligned) cursor_.load(p_, weights_ = {});
        last = partial + partial_stride >= partials_end;
        cursor_.advance(last ? wrap : p_.tile_stride, last ? p_.k_stride / 16 : 0);
        multiply(weights_, x, accumulators);
        if (C::kAligned) cursor_.load(p_, weights_);
        norm.template rescale</*kAfter=*/true>(accumulators);
        store(partial, accumulators);
        partial += partial_stride;
      } while (!last);
      accumulates = has_partial;
    } while (more);
  }

 private:
  __device__ bool gathers() const { return p_.is<C>(Work::kGrouped) && p_.has<C>(kGather); }
  __device__ uint32_t first_k(const Pass& pass) const {
    if (p_.owns_row<C>()) return pass.m.size ? threadIdx.y * kChunkK & p_.block_k - 1 : p_.k;
    return (blockIdx.x & p_.splits_k) * p_.block_k + threadIdx.y * kChunkK;
  }
  __device__ uint32_t x_buffer() const {
    return shared_ + (threadIdx.z * blockDim.y + threadIdx.y) * p_.tile_m * Chunk::kRowBytes;
  }
  __device__ __forceinline__ void copy_x(const Pass& pass, uint32_t k) const {
    Chunk::copy(x_buffer(), p_, pass.m, x_row_, k);
    Norm<C>(p_, shared_).copy_gain(k);
    commit_copies();
  }

  const Parameters& p_;
  const uint32_t shared_;
  WeightCursor<C> cursor_;
  WeightChunk weights_;
  int x_row_ = 0;  // For a gather: the row of x that the tile's row `lane` reads.
};

template <class C>
constexpr int kMaxThreads =
    32 *
    MmaTiling::resident_warps(8 * C::kFragments, sizeof(typename C::X) == 4 ? DType::kF32 : DType::kBF16);

template <class C>
__global__ void __launch_bounds__(kMaxThreads<C>, 1) nvfp4_mma(const __grid_constant__ Parameters p) {
  extern __shared__ __align__(128) uint8_t memory[];
  const uint32_t shared = shared_address(memory);
  // The blocks that launch_mma_in_clusters adds have no tile.
  if (!C::kAligned && p.is<C>(Work::kDense) && (blockIdx.x >> p.splits_k) * p.tile_m >= p.m) return;
  Scheduler<C> scheduler(p, reinterpret_cast<uint2*>(memory + p.group_table));
  if (p.is<C>(Work::kGrouped) && scheduler.done()) return;

  Mainloop<C> mainloop(p, shared);
  Reduction<C> reduction(p, shared);
  Pass pass = scheduler.next();
  mainloop.prologue(pass);
  reduction.set_up_cluster();
  while (true) {
    reduction.load_operands(pass);
    mainloop.run(pass);
    reduction.share_operands(pass);
    const Pass finished = pass;
    const bool done = C::kOnePass || scheduler.done();
    if (!done) mainloop.prologue(pass = scheduler.next());
    __syncthreads();
    reduction.run(finished);
    if (done) return;
    __syncthreads();
  }
}

inline LaunchShape launch_shape(const MatmulProblem& problem, const MmaTiling& tiling) {
  const unsigned m_tiles = !problem.groups                   ? ceil_div(problem.m, tiling.tile_m)
                           : !tiling.terms                   ? 1
                           : problem.fusion.forms & kCombine ? problem.fusion.combine.tokens
                                                             : problem.m;
  return {dim3(m_tiles * tiling.split_k, tiling.clusters),
          dim3(32, tiling.k_warps, tiling.warps / tiling.k_warps),
          tiling.shared_bytes(problem.x_type, problem.groups, problem.fusion.forms), tiling.split_k};
}

}  // namespace nvfp4::mma
