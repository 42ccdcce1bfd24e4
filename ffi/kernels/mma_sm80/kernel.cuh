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
//   blockIdx    rank in the cluster (and the tile of M if dense), cluster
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
  // On SM100 this kernel would spill a value that the others keep in a register.
  static constexpr bool kIsCrowded = std::is_same_v<C, Config<__half, 1, Variant::kGrouped>>;

 public:
  __device__ Mainloop(const Parameters& p, uint32_t shared) : p_(p), shared_(shared) {}

  // Issues the first loads, x before the weights, because they complete in order. A warp with no tile or no
  // chunk of its own loads nothing.
  __device__ __forceinline__ void prologue(const Pass& pass) {
    const uint32_t k = threadIdx.z * kTileN < pass.n_size ? first_k() : p_.k;
    if (C::kGathers && pass.m.begin + pass.m.size > window_ + 32) move_window(pass.m.begin);
    if (k < p_.k) copy_x(pass, k);
    cursor_.start(p_, pass.m.group, pass.n_begin + threadIdx.z * kTileN, k);
    weights_ = {};
    if (C::kAligned) cursor_.load(p_, weights_);
  }

  // Fills the warp's partials. With no chunk of its own, they are zeros.
  __device__ __forceinline__ void run(const Pass& pass) {
    if (threadIdx.z * kTileN >= pass.n_size) return;
    const uint32_t lane = lane_index<C>(), stride = blockDim.z * p_.tile_bytes;
    const uint32_t partial_stride = kIsCrowded ? stride : opaque(stride);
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
    uint32_t k = first_k();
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
  __device__ __forceinline__ void move_window(int first) {
    window_ = first, x_row_ = min(first + threadIdx.x, p_.m - 1);
    if (!p_.has<C>(kGather)) return;
    const Fusion& fusion = p_.problem.fusion;
    x_row_ = min(max(load_global<int32_t, C::kAligned>(fusion.gather + x_row_), 0), fusion.x_rows - 1);
  }
  __device__ uint32_t first_k() const {
    return (blockIdx.x & p_.splits_k) * p_.block_k + threadIdx.y * kChunkK;
  }
  __device__ uint32_t x_buffer() const {
    return shared_ + (threadIdx.z * blockDim.y + threadIdx.y) * p_.tile_m * Chunk::kRowBytes;
  }
  __device__ __forceinline__ void copy_x(const Pass& pass, uint32_t k) const {
    Chunk::copy(x_buffer(), p_, pass.m,
                C::kGathers ? __shfl_down_sync(kAllLanes, x_row_, pass.m.begin - window_) : 0, k);
    Norm<C>(p_, shared_).copy_gain(k);
    commit_copies();
  }

  const Parameters& p_;
  const uint32_t shared_;
  WeightCursor<C> cursor_;
  WeightChunk weights_;
  // Lane i has the row of x for the product's row window_ + i. Tiles of M come in order, so one load of a
  // gather's indices serves several.
  int window_ = -32, x_row_ = 0;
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
  if (!C::kAligned && !p.is_grouped<C>() && (blockIdx.x >> p.splits_k) * p.tile_m >= p.m) return;
  Scheduler<C> scheduler(p, reinterpret_cast<uint2*>(memory + p.group_table));
  if (p.is_grouped<C>() && scheduler.done()) return;

  Mainloop<C> mainloop(p, shared);
  Reduction<C> reduction(p, shared);
  Pass pass = scheduler.next();
  mainloop.prologue(pass);
  reduction.set_up_cluster();
#if __CUDA_ARCH__ >= 900
  if (C::kGathers) start_next_kernel();  // That of a weighted sum.
#endif
  while (true) {
    reduction.load_operands(pass);
    mainloop.run(pass);
    commit_copies(), wait_copies<0>();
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
  const unsigned m_tiles = problem.groups ? 1 : ceil_div(problem.m, tiling.tile_m);
  return {dim3(m_tiles * tiling.split_k, tiling.clusters),
          dim3(32, tiling.k_warps, tiling.warps / tiling.k_warps),
          tiling.shared_bytes(problem.x_type, problem.groups, problem.fusion.forms), tiling.split_k};
}

}  // namespace nvfp4::mma
