// y = epilogue(x * w^T) on Hopper's warpgroup MMA, dense or grouped.
//
// The weights are unpacked straight into the MMA's A registers. x is its B operand, which it reads from
// shared memory.
//
//   who        owns                                                                     in
//   cluster    a tile_m x tile_n tile of y; without split-K, tile after tile            schedule.cuh
//   block      an even share of the tile's K                                            split_k.cuh
//   producer   one warp, which keeps the pipeline full, across tiles too                producer.cuh
//   consumer   warp w: n = 16w to 16w + 15. Where tile_n is 64, the warpgroups have     operands.cuh,
//   store.cuh
//              the same n and interleave their chunks of K
#include "kernels/common/launch.cuh"
#include "kernels/wgmma_sm90/operands.cuh"
#include "kernels/wgmma_sm90/producer.cuh"
#include "kernels/wgmma_sm90/split_k.cuh"

namespace nvfp4 {
namespace wgmma {
namespace {

// Tells the producer that one more warp is done with this stage.
__device__ __forceinline__ void release(const Parameters& p, uint32_t buffers, uint32_t stage,
                                        bool active = true) {
  barrier_arrive(stage_barriers(buffers, stage) + kEmpty, active & (threadIdx.x % 32 < releasing_lanes(p)));
}

template <class Traits>
__device__ __forceinline__ uint32_t k_warpgroup_of(uint32_t warp) {
  return Traits::kKWarpgroups > 1 ? warp / Traits::kNWarps : 0;
}

// Adds this warp's share of K to `accumulators`. Returns the last stage, which may still have MMAs reading
// it.
template <class T, class Traits>
__device__ __forceinline__ uint32_t mainloop(const Parameters& p, uint32_t buffers, int warp,
                                             PipelineState& state,
                                             float (&accumulators)[Traits::kAccumulators]) {
  constexpr uint32_t kNone = ~0u;
  constexpr int kChunkBlocks = kChunkK / 16, kStageBlocks = Traits::kStageK / 16, kBatch = Traits::kBatch;
  // A stage is released one batch into the next. But warpgroups that interleave each hold a stage, which
  // leaves few in flight, so they wait for its last batch and release it at once. The others hide that wait.
  constexpr bool kDrains = Traits::kKWarpgroups > 1;
  const uint32_t lane = threadIdx.x % 32, k_warpgroup = k_warpgroup_of<Traits>(warp);
  const uint64_t first_x = matrix_descriptor(buffers, p.x_layout);
  WeightReader<T, Traits> weights((warp - k_warpgroup * Traits::kNWarps) * 16 + lane / 4 * 2, lane % 4);
  auto read = [&](PipelineState at, int block) {
    weights.read(buffers + p.weight_buffers + at.chunk_slot * Traits::kChunkBytes, block);
  };
  auto wait = [&](PipelineState at) {
    barrier_wait(stage_barriers(buffers, at.stage) + (Traits::kReordersX ? kReordered : kFull), at.parity);
  };

  uint32_t held = kNone, chunks = ceil_div(chunk_count(p) - k_warpgroup, Traits::kKWarpgroups);
  if (Traits::kReadsAhead) wait(state), read(state, 0);
#pragma unroll 1
  do {
    --chunks;
#pragma unroll
    for (int part = 0; part < Traits::kChunkStages; ++part) {
      const PipelineState current = state;
      const uint64_t x = first_x + current.stage * (Traits::kStageBytes / 16);
      if (part || !Traits::kReadsAhead) wait(current);
      state.next_stage(p, Traits::kKWarpgroups);
#pragma unroll
      for (int first = 0; first < kStageBlocks; first += kBatch) {
        const int block = part * kStageBlocks + first, next_block = (block + kBatch) % kChunkBlocks;
        uint32_t a[2][2 * kBatch];
        if (!Traits::kReadsAhead) read(current, block);
        weights.unpack(block, a);
        if (!next_block) state.next_chunk(p, Traits::kKWarpgroups);
        if (Traits::kReadsAhead) {
          const PipelineState next =
              next_block || chunks ? state : current;  // The last chunk is reread, unused.
          if (!next_block) wait(next);
          read(next, next_block);
        }
        wgmma_fence();
#pragma unroll
        for (int b = 0; b < kBatch; ++b) {
          const int byte = (first + b) / 4 * Traits::kBoxBytes + (first + b) % 4 * 32;
          wgmma_async<T>(accumulators, {a[0][2 * b], a[1][2 * b], a[0][2 * b + 1], a[1][2 * b + 1]},
                         x + byte / 16);
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (first == (kDrains ? kStageBlocks - kBatch : 0)) {
          if (kDrains) wgmma_wait<0>(), held = current.stage;
          release(p, buffers, held, kDrains || part || held != kNone);
        }
      }
      held = current.stage;
    }
  } while (chunks);
  return held;
}

template <class T, class Traits>
__device__ __forceinline__ void consume(const Parameters& p, const Scheduler<Traits>& scheduler,
                                        uint32_t buffers, int warp) {
  constexpr int kFragments = Traits::kAccumulators / 4;
  const uint32_t k_warpgroup = k_warpgroup_of<Traits>(warp);
  PipelineState state = {k_warpgroup, k_warpgroup};
  scheduler.for_each_tile([&](Tile tile) {
    const ScatterRole role(p, warp);
    if (const int n = tile.n_begin + role.stored_warp(p) * 16 + threadIdx.x % 16; n < p.problem.n) {
      prefetch_column(p.problem.epilogue, tile.m.group * p.problem.n + n);
    }

    float accumulators[Traits::kAccumulators] = {};
    fence_accumulators(accumulators);
    const uint32_t held = mainloop<T, Traits>(p, buffers, warp, state, accumulators);
    const TileStore<T> tile_store(p, tile, role.stored_warp(p));
    wgmma_wait<0>();
    fence_accumulators(accumulators);
    if (Traits::kKWarpgroups > 1 || p.split_k > 1) {
      named_barrier_wait(kMainloopDone, Traits::kPipelineReaders);
      if (Traits::kKWarpgroups > 1 && !reduce_warpgroups<Traits>(buffers, warp, accumulators)) return;
      return reduce_cluster_and_store<T, Traits>(p, tile, role, tile_store, buffers, accumulators);
    }
    release(p, buffers, held);
    tile_store.template store<kFragments>(0, 1, kFragments, [&](int i) { return fragment(accumulators, i); });
  });
}

// Warp s initializes stage s: one thread would take a third of a microsecond over them all.
template <class Traits>
__device__ __forceinline__ void init_barriers(const Parameters& p, uint32_t buffers, int warp) {
  if (warp >= WgmmaTiling::kMaxStages || !elect_one()) return;
  const uint32_t barriers = stage_barriers(buffers, warp);
  barrier_init(barriers + kFull, 1);
  barrier_init(barriers + kEmpty, Traits::kNWarps * releasing_lanes(p));
  if (Traits::kReordersX) barrier_init(barriers + kReordered, kReorderingWarps);
  if (warp == 0) barrier_init(reduction_barrier(buffers), Traits::kNWarps);
  fence_barrier_init(), fence_async_proxy();
}

template <class T, int kTileM, int kTileN>
__global__ void __launch_bounds__(128 * (TileTraits<kTileM, kTileN>::kConsumers + 1), 1)
    nvfp4_wgmma(const __grid_constant__ Parameters p, const __grid_constant__ TensorMaps maps) {
  using Traits = TileTraits<kTileM, kTileN>;
  extern __shared__ __align__(WgmmaTiling::kAlignment) uint8_t memory[];
  const uint32_t buffers = shared_address(memory) + WgmmaTiling::kAlignment;
  const int warp = warp_index();

  if (warp == Traits::kConsumerWarps + 1 && elect_one()) {
    prefetch_tensor_map(maps.codes), prefetch_tensor_map(maps.block_scales), prefetch_tensor_map(maps.x);
  }
  init_barriers<Traits>(p, buffers, warp);
  const Scheduler<Traits> scheduler(p, reinterpret_cast<uint2*>(memory + p.group_table));
  if (warp == 0) load_first_stage(p, maps, scheduler, buffers);
  __syncthreads();

  if (warp >= Traits::kConsumerWarps) {
    decrease_registers<Traits::kProducerRegisters>();
    if (warp == Traits::kConsumerWarps) {
      produce<Traits>(p, maps, scheduler, buffers);
    } else if constexpr (Traits::kReordersX) {
      reorder<Traits>(p, scheduler, buffers, warp - Traits::kConsumerWarps - 1);
    }
  } else {
    increase_registers<Traits::kConsumerRegisters>();
    consume<T, Traits>(p, scheduler, buffers, warp);
  }
}

template <class T>
Preloaded<void (*)(Parameters, TensorMaps)> kernel_for(const WgmmaTiling& tiling) {
#define NVFP4_MATCH(M, N) \
  if (tiling.tile_m == M && tiling.tile_n == N) return preloaded<nvfp4_wgmma<T, M, N>>();
  NVFP4_WGMMA_TILES(NVFP4_MATCH)
#undef NVFP4_MATCH
  return {};
}

Parameters parameters_for(const MatmulProblem& problem, const WgmmaTiling& tiling, int stages) {
  const int64_t chunks = ceil_div(problem.k, kChunkK);
  Parameters p = {};
  p.problem = problem;
  p.x_layout = kSwizzledLayout;
  p.terms = terms_of(problem.x_type);
  p.tile_rows = tiling.tile_m / p.terms;
  p.dense_m_tiles = ceil_div(problem.m, p.tile_rows);
  p.n_tiles = ceil_div(problem.n, tiling.tile_n);
  p.chunks_each = chunks / tiling.split_k;
  p.extra_chunks = chunks % tiling.split_k;
  p.split_k = tiling.split_k;
  p.stages = stages;
  p.chunk_slots = tiling.chunk_slots(stages);
  p.weight_buffers = stages * tiling.x_stage_bytes();
  p.group_table = tiling.shared_bytes(stages, 0);
  p.grouped = problem.groups;
  p.scales_by_tma = problem.k % kChunkK == 0 && is_aligned(problem.block_scales, 16);
  p.stores_words = p.terms == 1 && problem.epilogue.y_type == problem.x_type && problem.n % 2 == 0 &&
                   is_aligned(problem.epilogue.y, 4);
  return p;
}

cudaError_t make_tensor_maps(const Parameters& p, const WgmmaTiling& tiling, TensorMaps* maps) {
  const MatmulProblem& problem = p.problem;
  const uint64_t n = problem.n, x_rows = problem.m * p.terms, x_pitch = problem.k * 2;
  const uint64_t matrices = problem.groups ? problem.groups : 1;
  const uint32_t tile_m = tiling.tile_m, tile_n = tiling.tile_n, lines = tiling.stage_lines();
  // The outer dimension of x runs along K, a line at a time, so that a stage is one box.
  const TensorLayout x = {problem.x,
                          {kLineBytes, x_rows, x_pitch / kLineBytes},
                          {x_pitch, kLineBytes},
                          {kLineBytes, tile_m, lines}};
  auto weights = [&](const uint8_t* base, uint64_t pitch, uint32_t chunk_bytes) {
    return TensorLayout{base, {pitch, n, matrices}, {pitch, pitch * n}, {chunk_bytes, tile_n, 1}};
  };
  const TensorLayout codes = weights(problem.codes, problem.k / 2, kChunkCodeBytes);
  const TensorLayout scales = weights(problem.block_scales, problem.k / 16, kChunkScaleBytes);
  if (auto status = make_tensor_map(x, &maps->x)) return status;
  if (auto status = make_tensor_map(codes, &maps->codes)) return status;
  // The kernel prefetches this map even where it does not use it.
  return make_tensor_map(p.scales_by_tma ? scales : codes, &maps->block_scales);
}

}  // namespace
}  // namespace wgmma

cudaError_t load_wgmma() { return load_listed_kernels(); }

cudaError_t launch_wgmma(const MatmulProblem& problem, const WgmmaTiling& tiling, cudaStream_t stream) {
  using namespace wgmma;
  const int stages = tiling.stages(problem.groups);
  const Parameters p = parameters_for(problem, tiling, stages);
  TensorMaps maps;
  if (auto status = make_tensor_maps(p, tiling, &maps)) return status;

  const auto kernel =
      problem.x_type == DType::kF16 ? kernel_for<__half>(tiling) : kernel_for<__nv_bfloat16>(tiling);
  const LaunchShape shape = {dim3(tiling.split_k, tiling.clusters), dim3(128 * (tiling.consumers() + 1)),
                             tiling.shared_bytes(stages, problem.groups), tiling.split_k};
  return launch(kernel, shape, stream, p, maps);
}

}  // namespace nvfp4
