// dx = dy * dequantize(w) on Hopper's warpgroup MMA, dense or grouped: the gradient of a matmul's x.
//
// The weights are unpacked straight into the MMA's A registers, and dy is its B operand in shared memory. A
// register must hold two adjacent n, whereas a byte holds two adjacent k. ldmatrix bridges that: transposing
// the codes as 16-bit elements gives a lane four k for each of two n, the order that Unpack::strided undoes.
//
//   who        owns                                                                      in
//   cluster    a tile_m x tile_k tile of dx; unless N is split, tile after tile          schedule.cuh
//   block      an even share of the tile's N                                             store.cuh
//   producer   every fourth stage of the pipeline, across tiles too                      producer.cuh
//   consumer   32 k, of which lane g,t has 4g to 4g + 3. Where tile_k is 128, two warps
//              share them, and each lane has the first two or the last two
#include "kernels/common/launch.cuh"
#include "kernels/ptx/wgmma_sm90.cuh"
#include "kernels/transposed_sm90/producer.cuh"
#include "kernels/transposed_sm90/store.cuh"
#include "kernels/transposed_sm90/unaligned.cuh"

namespace nvfp4 {
namespace transposed {
namespace {

// The first of a lane's k in a tile. Where two warps share 32 k, the choice spreads their results over all
// banks.
template <class Traits>
__device__ __forceinline__ uint32_t first_k(uint32_t warp, uint32_t lane) {
  return warp * Traits::kMmas / 2 * 32 + lane / 4 * 4 + (Traits::kMmas == 1 ? (warp + lane / 16) % 2 * 2 : 0);
}

// A lane's A operands, a batch of MMAs at a time: `read` loads its bytes, and `unpack` makes operands of
// them. Unless kExact, each scale has two terms.
template <class Traits, bool kExact>
class WeightReader {
  static constexpr int kMmas = Traits::kMmas, kPitch = Traits::kTileK / 2;
  using Codes = Unpack<__nv_bfloat16>;
  using Pair = Codes::Pair;

 public:
  static constexpr int kSteps = kExact && kMmas == 1 && Traits::kStageN == 128 ? 4 : 2;  // Of 16 n.

  __device__ WeightReader(uint32_t warp, uint32_t lane) {
    const uint32_t k = first_k<Traits>(warp, lane), slab = warp * kMmas / 2, line = lane * kPitch;
    codes_ = opaque(Traits::kCodes + line + (slab ^ line / 128 % (kPitch / 16)) * 16);  // TMA's swizzle.
    scales_ = opaque(Traits::scales_at(0, k / 16, lane % 4));
    if (kMmas == 1) byte_selector_ = opaque(k % 4 ? 0xB391u : 0xA280u);
  }

  __device__ __forceinline__ void read(uint32_t stage, int step) {
#pragma unroll
    for (int i = 0; i < kSteps / 2; ++i, step += 2) {
      load_transposed_matrices(stage + codes_ + step * 16 * kPitch, words_[i]);
      const uint32_t scales = stage + scales_ + step * Traits::kBlocks * 32;
      reinterpret_cast<uint4&>(high_[i]) = shared_at<uint4>(scales);
      if (!kExact) reinterpret_cast<uint4&>(low_[i]) = shared_at<uint4>(scales + Traits::kRemainders);
    }
  }

  // a[s][j] is the operand of MMA j in the batch's step s.
  __device__ __forceinline__ void unpack(uint32_t (&a)[kSteps][kMmas][4]) const {
#pragma unroll
    for (int half = 0; half < 2 * kSteps; ++half) {  // Of a step: eight n.
      const Pair high = bit_cast<Pair>(high_[half / 4][half % 4]);
      uint32_t codes[4];
      if constexpr (kMmas == 2) {
        Codes::strided(words_[half / 4][half % 4], codes);
      } else {  // The second half of Codes::strided, on the lane's own byte of each n.
        const uint32_t bytes = permute_bytes(words_[half / 4][half % 4], 0, byte_selector_);
        codes[0] = (bytes & 0x000F000F) * 0x1040 & Codes::kCodeBits, codes[1] = bytes << 2 & Codes::kCodeBits;
      }
#pragma unroll
      for (int i = 0; i < 2 * kMmas; ++i) {
        const Pair code = bit_cast<Pair>(codes[i]);
        a[half / 2][i / 2][half % 2 * 2 + i % 2] = bit_cast<uint32_t>(
            kExact ? __hmul2(code, high)
                   : __hfma2(code, high, __hmul2_rn(code, bit_cast<Pair>(low_[half / 4][half % 4]))));
      }
    }
  }

 private:
  alignas(16) uint32_t words_[kSteps / 2][4], high_[kSteps / 2][4], low_[kSteps / 2][4];
  uint32_t codes_, scales_, byte_selector_;
};

// Adds stages to `accumulators`, until none are left or the next one has another unit. The first has arrived.
template <class Traits, bool kExact>
__device__ __forceinline__ void mainloop(const Parameters& p, Shared shared, uint32_t warp, Unit unit,
                                         uint32_t& stage_count, PipelineState& state,
                                         float (&accumulators)[Traits::kMmas][Traits::kTileM / 2]) {
  constexpr uint32_t kNone = ~0u;
  constexpr int kSteps = WeightReader<Traits, kExact>::kSteps, kStageSteps = Traits::kStageN / 16;
  constexpr bool kReadsAhead = kExact && Traits::kTileM <= 128;
  WeightReader<Traits, kExact> weights(warp, threadIdx.x % 32);
  uint32_t held = kNone;  // The stage before, whose last batch may still be running.
  auto release = [&] { barrier_arrive(shared.empty(held), held != kNone); };
  auto read = [&](PipelineState at, int step) {
    weights.read(shared.stages() + at.stage * Traits::kStageBytes, step);
  };
  Unit next_unit;
  auto await = [&](PipelineState at) {
    barrier_wait(shared.full(at.stage), at.parity);
    next_unit = shared_at<Unit>(shared.unit(at.stage));
  };

  for (auto& some : accumulators) fence_accumulators(some);
  if (kReadsAhead) read(state, 0);
#pragma unroll 1
  do {
    const PipelineState current = state;
    const uint64_t dy = matrix_descriptor(shared.stages() + current.stage * Traits::kStageBytes, p.dy_layout);
    state.advance(p, 1), --stage_count;
    const PipelineState next = stage_count ? state : current;  // What is read after the last stage is unused.
#pragma unroll
    for (int step = 0; step < kStageSteps; step += kSteps) {
      const bool is_last = step + kSteps == kStageSteps;
      uint32_t a[kSteps][Traits::kMmas][4];
      if (!kReadsAhead) read(current, step);
      weights.unpack(a);
      if (kReadsAhead && is_last) await(next);
      if (kReadsAhead) read(is_last ? next : current, is_last ? 0 : step + kSteps);
      wgmma_fence();
#pragma unroll
      for (int s = 0; s < kSteps; ++s) {
        const int byte = (step + s) / 4 * Traits::kTileM * 128 + (step + s) % 4 * 32;
#pragma unroll
        for (int j = 0; j < Traits::kMmas; ++j) {
          wgmma_async<__nv_bfloat16>(accumulators[j], {a[s][j][0], a[s][j][1], a[s][j][2], a[s][j][3]},
                                     dy + byte / 16);
        }
      }
      wgmma_commit();
      if (!kReadsAhead && is_last) await(next);
      wgmma_wait<1>();
      if (step == 0) release();
    }
    held = current.stage;
  } while (stage_count && __all_sync(~0u, next_unit.value == unit.value));
  wgmma_wait<0>();
  for (auto& some : accumulators) fence_accumulators(some);
  release();
}

template <class Traits>
__device__ __forceinline__ void consume(const Parameters& p, const Scheduler<Traits>& scheduler,
                                        Shared shared, uint32_t warp) {
  using Fragments = typename TileStore<Traits>::Fragments;
  const bool rounds = p.problem.dx_type == DType::kBF16;
  PipelineState state;
  scheduler.for_each_tile([&](Tile tile) {
    float accumulators[Traits::kMmas][Traits::kTileM / 2] = {};
    barrier_wait(shared.full(state.stage), state.parity);
    Unit unit = shared_at<Unit>(shared.unit(state.stage));
#pragma unroll 1
    for (uint32_t left = scheduler.stage_count;;) {
      if (__all_sync(~0u, unit.is_exact())) {
        mainloop<Traits, true>(p, shared, warp, unit, left, state, accumulators);
      } else {
        mainloop<Traits, false>(p, shared, warp, unit, left, state, accumulators);
      }
      if (!left) break;
      // As from one part of a joined weight to the next. The ratio of the units alone could overflow.
      const float before = unit.scale();
      unit = shared_at<Unit>(shared.unit(state.stage));
      const float inverse = __frcp_rn(unit.scale());
#pragma unroll
      for (auto& some : accumulators) {
#pragma unroll
        for (float& sum : some) sum = sum * before * inverse;
      }
    }
    const float scale = unit.scale() * Unpack<__nv_bfloat16>::kUnit;
    auto get = [&](int i, Fragments& v) {
#pragma unroll
      for (int j = 0; j < Traits::kMmas; ++j) {
        auto scaled = [&](int c) { return accumulators[j][4 * i + c] * scale; };
        v[j] = {scaled(0), scaled(1), scaled(2), scaled(3)};
      }
    };
    auto for_each_fragment = [&](auto put) {
#pragma unroll
      for (int i = 0; i < Traits::kTileM / 8; ++i) {
        Fragments v;
        get(i, v), put(i, v);
      }
    };

    const TileStore<Traits> store(p, shared, tile, first_k<Traits>(warp, threadIdx.x % 32));
    if (p.split_n > 1) {
      reduce_cluster<Traits>(p, shared, tile.m.size, get, [&](int i, const Fragments& v) {
        rounds ? store.put_bfloat16(i, v) : store.put_float32(i, v);
      });
    } else if (rounds) {
      for_each_fragment([&](int i, const Fragments& v) { store.put_bfloat16(i, v); });
    } else {
      for_each_fragment([&](int i, const Fragments& v) { store.put_float32(i, v); });
    }
    if (rounds) store.flush(warp);
  });
  wait_tma_stores();
}

template <int kTileM, int kTileK>
__global__ void __launch_bounds__(32 * (kConsumers + kProducers), 1)
    nvfp4_transposed(const __grid_constant__ Parameters p) {
  using Traits = TileTraits<kTileM, kTileK>;
  extern __shared__ __align__(TransposedTiling::kHeaderBytes) uint8_t memory[];
  const Shared shared = {shared_address(memory)};
  const int warp = warp_index();

  if (warp < TransposedTiling::kMaxStages && elect_one()) {
    barrier_init(shared.full(warp), 1 + 32);            // TMA's loads, and each lane that writes scales.
    barrier_init(shared.empty(warp), 32 * kConsumers);  // Each lane that reads the stage.
    if (warp == 0) barrier_init(shared.reduced(), 1);
    fence_barrier_init(), fence_async_proxy();
  }
  if (warp == kConsumers && elect_one())
    prefetch_tensor_map(p.codes), prefetch_tensor_map(p.dy), prefetch_tensor_map(p.dx);
  const Scheduler<Traits> scheduler(p, reinterpret_cast<uint2*>(memory + p.group_table));
  __syncthreads();
  if (p.split_n > 1) cluster_arrive();

  if (warp >= kConsumers) {
    decrease_registers<88>();
    produce<Traits>(p, scheduler, shared, warp - kConsumers);
  } else {
    increase_registers<208>();
    consume<Traits>(p, scheduler, shared, warp);
  }
}

Preloaded<void (*)(Parameters)> kernel_for(const TransposedTiling& tiling) {
#define NVFP4_MATCH(M, K) \
  if (tiling.tile_m == M && tiling.tile_k == K) return preloaded<nvfp4_transposed<M, K>>();
  NVFP4_TRANSPOSED_TILES(NVFP4_MATCH)
#undef NVFP4_MATCH
  return {};
}

bool is_addressable(const TransposedProblem& p) {
  return is_aligned(p.dy, 16) && is_aligned(p.codes, 16) && is_aligned(p.block_scales, 16) &&
         is_aligned(p.row_scales, 16) && is_aligned(p.dx, 16) && is_aligned(p.group_sizes, 4);
}

}  // namespace
}  // namespace transposed

cudaError_t load_transposed() { return load_listed_kernels(); }

cudaError_t launch_transposed(const TransposedProblem& problem, const TransposedTiling& tiling,
                              cudaStream_t stream) {
  using namespace transposed;
  // Updating a CUDA graph's node keeps its cluster size, so both kernels take the same grid.
  LaunchShape shape = {dim3(tiling.split_n, tiling.clusters), dim3(32 * (kConsumers + kProducers)),
                       group_table_bytes(problem.groups), tiling.split_n};
  if (!is_addressable(problem))
    return launch(preloaded<nvfp4_transposed_unaligned>(), shape, stream, problem);

  Parameters p = {problem};
  p.k_tiles = ceil_div(problem.k, tiling.tile_k);
  p.stages = tiling.stages(problem.groups);
  p.split_n = tiling.split_n;
  p.group_table = tiling.shared_bytes(p.stages, 0);
  p.partial_sums = p.group_table - tiling.epilogue_bytes();
  p.results = tiling.split_n > 1 ? TransposedTiling::kHeaderBytes + tiling.share_bytes() : p.partial_sums;
  p.dy_layout = kSwizzledLayout;

  const uint64_t m = problem.m, n = problem.n, pitch = problem.k / 2, matrices = std::max(problem.groups, 1);
  const uint32_t tile_m = tiling.tile_m, code_line = tiling.tile_k / 2, stage_n = tiling.stage_n();
  if (auto status = make_tensor_map({problem.dy, {2 * n, m, 1}, {2 * n, 2 * n * m}, {128, tile_m, 1}}, &p.dy))
    return status;
  if (auto status = make_tensor_map(
          {problem.codes, {pitch, n, matrices}, {pitch, pitch * n}, {code_line, stage_n, 1}}, &p.codes))
    return status;
  // The outer dimension runs along K, a line at a time. float32 results do not use this map.
  if (auto status = make_tensor_map(
          {problem.dx, {128, m, pitch / 32}, {4 * pitch, 128}, {128, 8, code_line / 32}}, &p.dx))
    return status;
  shape.shared_bytes = tiling.shared_bytes(p.stages, problem.groups);
  return launch(kernel_for(tiling), shape, stream, p);
}

}  // namespace nvfp4
