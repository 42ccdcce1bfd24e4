// Weight-only FP8 on Hopper's warpgroup MMA, dense or grouped.
//
// TMA brings both operands to shared memory, the weight as bytes. It is widened in registers and is the MMA's
// A operand, and x is the B operand.
//
//   who          owns
//   cluster      a kTileM x 128 tile of y
//   block        an even share of the tile's K, and in the epilogue every split_k-th group of 8 rows
//   warp w       n = 16 w ... 16 w + 15, and in the epilogue row w of each group
//   thread 0     also refills the pipeline
//
// A warpgroup widens a whole stage, and then waits for its MMAs. The two take turns, so one widens while the
// other has the tensor cores. With no producer warp, two blocks of a small tile fit on an SM.
#include <algorithm>

#include "kernels/common/elements.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/m_tiles.cuh"
#include "kernels/ptx/cluster_sm90.cuh"
#include "kernels/ptx/tma_sm90.cuh"
#include "kernels/ptx/wgmma_sm90.cuh"
#include "kernels/w8a16_sm80/widen.cuh"
#include "kernels/w8a16_sm90/w8a16_wgmma.h"

namespace nvfp4 {
namespace {

constexpr int kTileN = W8A16Tiling::kTileN, kWarps = kTileN / 16, kMostStages = 8;
constexpr int kLineBytes = 128, kLineK = 64;  // Of a row of x, as the MMA reads it.
constexpr int kSwizzleBytes = 1024;           // Stages are aligned to this. The barriers take the first.
constexpr int kTableBytes = 9 * 1024, kSharedBytes = 227 * 1024;
constexpr int kSumPitch = kTileN + 4;  // The padding spreads a warp's accumulators over all banks.
constexpr int kBandTiles = 8;  // Along M. The blocks that run together then share both operands in L2.
static_assert((kMaxGroups + 1) * sizeof(uint2) <= kTableBytes);

template <int kTileM>
struct Traits {
  // A stage's sums get their scale at once, which takes two sets of accumulators. The largest tile has room
  // for one, and for half as deep a stage.
  static constexpr bool kScalesStages = kTileM < W8A16Tiling::kMostTileM;
  static constexpr int kStageK = kScalesStages ? kW8A16ChunkK : kLineK;
  static constexpr int kXBytes = kTileM * kStageK * 2, kStageBytes = kXBytes + kTileN * kStageK;
  static constexpr int kAccumulators = kTileM / 2, kBlocksPerSm = W8A16Tiling::blocks_per_sm(kTileM);
};

struct Parameters {
  W8A16Problem problem;
  int split_k, stages;
  int first_stage;  // Its offset in shared memory.
  CUtensorMap x, values;
};

template <class T, int kTileM>
class Block : Traits<kTileM> {
  using Base = Traits<kTileM>;
  using Base::kAccumulators, Base::kScalesStages, Base::kStageBytes, Base::kStageK, Base::kXBytes;

 public:
  __device__ Block(const Parameters& p, uint8_t* memory, MTile rows, int first_n)
      : p_(p), memory_(memory), rows_(rows), first_n_(first_n) {}

  __device__ __forceinline__ void run() {
    if (threadIdx.x == 0) {
      for (int slot = 0; slot < p_.stages; ++slot)
        barrier_init(full(slot), 1), barrier_init(empty(slot), kWarps);
      fence_barrier_init(), fence_async_proxy();
      for (int slot = 0; slot < p_.stages && begin_ + slot < end_; ++slot) load(begin_ + slot, slot);
    }
    __syncthreads();
    mainloop();
    store();
  }

 private:
  __device__ __forceinline__ uint32_t full(int slot) const { return shared_address(memory_) + 16 * slot; }
  __device__ __forceinline__ uint32_t empty(int slot) const { return full(slot) + 8; }
  __device__ __forceinline__ uint32_t stage(int slot) const {
    return shared_address(memory_) + p_.first_stage + slot * kStageBytes;
  }

  __device__ __forceinline__ void load(int step, int slot) const {
    barrier_expect(full(slot), kStageBytes);
    tma_load(stage(slot) + kXBytes, p_.values, step * kStageK, first_n_, rows_.group, full(slot));
#pragma unroll
    for (int line = 0; line < kStageK / kLineK; ++line) {
      tma_load(stage(slot) + line * kTileM * kLineBytes, p_.x, 2 * (step * kStageK + line * kLineK),
               rows_.begin, 0, full(slot));
    }
  }

  // The scales of this lane's two rows of the weight. Past the end of N they are never used.
  __device__ __forceinline__ float2 load_scales(int step) const {
    const W8A16Problem& problem = p_.problem;
    const auto of_row = [&](int n) {
      const int64_t row = int64_t{rows_.group} * problem.product.n + min(n, int(problem.product.n) - 1);
      return __ldg(problem.scales + row * problem.scale_columns + min(step, problem.scale_columns - 1));
    };
    return {of_row(first_n_ + n_), of_row(first_n_ + n_ + 8)};
  }

  // Of 16 k, the MMA wants the pairs t and t + 4 in lane 4 g + t: halves of the words t / 2 and t / 2 + 2.
  __device__ __forceinline__ uint4 read_weights(int slot, int run) const {
    const uint32_t row = n_ * kStageK, swizzle = row / 128 % (kStageK / 16);
    const uint32_t at = stage(slot) + kXBytes + row + 16 * (run ^ swizzle) + 4 * (t_ / 2);
    const auto pair = [&](int offset) { return widen<T>(shared_at<uint32_t>(at + offset), selector_); };
    return {pair(0), pair(8 * kStageK), pair(8), pair(8 * kStageK + 8)};
  }

  __device__ __forceinline__ void multiply(int slot, float (&sums)[kAccumulators]) const {
    uint4 a[kStageK / 16];
#pragma unroll
    for (int run = 0; run < kStageK / 16; ++run) a[run] = read_weights(slot, run);
    const uint64_t x = matrix_descriptor(stage(slot), kSwizzledLayout);
    fence_accumulators(sums);
    wgmma_fence();
#pragma unroll
    for (int run = 0; run < kStageK / 16; ++run) {
      wgmma_async<T>(sums, a[run], x + (run / 4 * kTileM * kLineBytes + run % 4 * 32) / 16);
    }
    wgmma_commit();
    wgmma_wait<0>();
    fence_accumulators(sums);
    barrier_arrive(empty(slot), threadIdx.x % 32 == 0);
  }

  __device__ __forceinline__ void mainloop() {
    int slot = 0, parity = 0, last_slot = 0, last_parity = 0;
#pragma unroll 1
    for (int step = begin_; step < end_; ++step) {
      if constexpr (kScalesStages) {
        const float2 scales = load_scales(step);
        float unscaled[kAccumulators] = {};
        barrier_wait(full(slot), parity);
        multiply(slot, unscaled);
#pragma unroll
        for (int i = 0; i < kAccumulators; ++i) sums_[i] += unscaled[i] * (i % 4 < 2 ? scales.x : scales.y);
      } else {
        barrier_wait(full(slot), parity);
        multiply(slot, sums_);
      }
      // The other warpgroup may still be reading this stage, so the one before it is refilled.
      if (threadIdx.x == 0 && step > begin_ && step - 1 + p_.stages < end_) {
        barrier_wait(empty(last_slot), last_parity);
        load(step - 1 + p_.stages, last_slot);
      }
      __syncwarp();
      last_slot = slot, last_parity = parity;
      if (++slot == p_.stages) slot = 0, parity ^= 1;
    }
  }

  __device__ __forceinline__ void sync_cluster() const {
    if (p_.split_k == 1) return __syncthreads();
    __cluster_barrier_arrive(), __cluster_barrier_wait();
  }

  // The sums go through shared memory, where they are transposed and the cluster adds them in order.
  __device__ __forceinline__ void store() const {
    float* const tile = reinterpret_cast<float*>(memory_ + p_.first_stage);
    const float2 scales = kScalesStages ? float2{1, 1} : load_scales(0);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kAccumulators; ++i) {
      const int m = i / 4 * 8 + 2 * t_ + i % 2;
      tile[m * kSumPitch + n_ + i % 4 / 2 * 8] = sums_[i] * (i % 4 < 2 ? scales.x : scales.y);
    }
    sync_cluster();

    const W8A16Problem& problem = p_.problem;
    const int column = threadIdx.x % 32 * 4, n = first_n_ + column;
#pragma unroll 4
    for (int m = rank_ * kWarps + threadIdx.x / 32; m < rows_.size && n < problem.product.n;
         m += p_.split_k * kWarps) {
      const int64_t at = int64_t{rows_.begin + m} * problem.product.n + n;
      float y[4] = {};
      if (problem.residual) elements::load_aligned(static_cast<const T*>(problem.residual) + at, y);
      float4* const own = reinterpret_cast<float4*>(tile + m * kSumPitch + column);
      float4 sum = *own;
      if (p_.split_k > 1) {
        sum = {};
#pragma unroll 2
        for (int rank = 0; rank < p_.split_k; ++rank) {
          sum = sum + *static_cast<const float4*>(__cluster_map_shared_rank(own, rank));
        }
      }
      y[0] += sum.x, y[1] += sum.y, y[2] += sum.z, y[3] += sum.w;
      elements::store_aligned(static_cast<T*>(problem.product.epilogue.y) + at, y);
    }
    if (p_.split_k > 1) sync_cluster();  // The others may still be reading this block's memory.
  }

  const Parameters& p_;
  uint8_t* const memory_;
  const MTile rows_;
  const int first_n_;
  const int rank_ = blockIdx.x % p_.split_k, steps_ = ceil_div(p_.problem.product.k, kStageK);
  const int begin_ = rank_ * steps_ / p_.split_k, end_ = (rank_ + 1) * steps_ / p_.split_k;
  const int n_ = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, t_ = threadIdx.x % 4;
  const uint32_t selector_ = pair_selector(t_ % 2);
  float sums_[kAccumulators] = {};
};

template <class T, int kTileM>
__global__ void __launch_bounds__(32 * kWarps, Traits<kTileM>::kBlocksPerSm)
    w8a16_wgmma(const __grid_constant__ Parameters p) {
  extern __shared__ __align__(kSwizzleBytes) uint8_t memory[];
  const MatmulProblem& product = p.problem.product;
  const MTiles<true> tiles(product, product.groups, kTileM, reinterpret_cast<uint2*>(memory + kSwizzleBytes));
  const uint32_t n_tiles = gridDim.x / p.split_k, band = blockIdx.y / kBandTiles * kBandTiles;
  const uint32_t height = min(kBandTiles, gridDim.y - band);
  const uint32_t in_band = (blockIdx.y - band) * n_tiles + blockIdx.x / p.split_k;
  const uint32_t m_tile = band + in_band % height;
  if (product.groups && m_tile >= tiles.size()) return;
  Block<T, kTileM>(p, memory, tiles[m_tile], in_band / height * kTileN).run();
}

template <class T, int kTileM>
cudaError_t launch_tiles(const W8A16Problem& problem, W8A16Tiling tiling, int sm_count, cudaStream_t stream) {
  if constexpr (kTileM < W8A16Tiling::kMostTileM) {
    if (tiling.tile_m > kTileM) return launch_tiles<T, 2 * kTileM>(problem, tiling, sm_count, stream);
  }
  using Shape = Traits<kTileM>;
  const MatmulProblem& product = problem.product;
  const uint64_t m = product.m, n = product.n, k = product.k, matrices = std::max<int>(product.groups, 1);
  const dim3 blocks(ceil_div(product.n, kTileN) * tiling.split_k, most_m_tiles(product, kTileM));

  Parameters p = {problem, tiling.split_k};
  p.first_stage = kSwizzleBytes + (product.groups ? kTableBytes : 0);
  const int resident =
      tiling.split_k > 1 || int64_t{blocks.x} * blocks.y > sm_count ? Shape::kBlocksPerSm : 1;
  p.stages = std::min((kSharedBytes / resident - 1024 - p.first_stage) / Shape::kStageBytes, kMostStages);
  const TensorLayout x = {product.x, {2 * k, m, 1}, {2 * k, 2 * k * m}, {kLineBytes, kTileM, 1}};
  const TensorLayout values = {problem.values, {k, n, matrices}, {k, k * n}, {Shape::kStageK, kTileN, 1}};
  if (auto status = make_tensor_map(x, &p.x)) return status;
  if (auto status = make_tensor_map(values, &p.values)) return status;
  const LaunchShape shape = {blocks, 32 * kWarps, p.first_stage + p.stages * Shape::kStageBytes,
                             tiling.split_k};
  return launch(preloaded<w8a16_wgmma<T, kTileM>>(), shape, stream, p);
}

}  // namespace

cudaError_t launch_w8a16_wgmma(const W8A16Problem& problem, W8A16Tiling tiling, int sm_count,
                               cudaStream_t stream) {
  constexpr int kLeast = W8A16Tiling::kLeastTileM;
  return problem.product.x_type == DType::kF16
             ? launch_tiles<__half, kLeast>(problem, tiling, sm_count, stream)
             : launch_tiles<__nv_bfloat16, kLeast>(problem, tiling, sm_count, stream);
}

cudaError_t load_w8a16_wgmma() { return load_listed_kernels(); }

}  // namespace nvfp4
