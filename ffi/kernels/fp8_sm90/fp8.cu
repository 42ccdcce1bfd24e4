// y = epilogue(x * w^T) at the FP8 rate of Hopper's warpgroup MMA, dense or grouped, with x already in E4M3.
//
// The weights are decoded to E4M3 straight into the MMA's A registers. x is its B operand, which it reads
// from shared memory. jax_nvfp4/_format/fp8.py is the specification.
//
//   who        owns                                                     in
//   block      a tile_m x tile_n tile of y, tile after tile             schedule.cuh
//   producer   one warp, which keeps the pipeline full                  producer.cuh
//   consumer   warp w: n = 8w to 8w + 7 of each half of the tile        operands.cuh, store.cuh
#include "kernels/common/launch.cuh"
#include "kernels/fp8_sm90/operands.cuh"
#include "kernels/fp8_sm90/producer.cuh"
#include "kernels/fp8_sm90/split_k.cuh"
#include "kernels/fp8_sm90/store.cuh"
#include "kernels/fp8_sm90/totals.cuh"
#include "kernels/ptx/wgmma_sm90.cuh"

namespace nvfp4 {

NVFP4_DEFINE_WGMMA(176, 88, "{%88, %89, %90, %91}, %92")  // No other kernel has this tile_m.

namespace fp8 {
namespace {

// Where cp.async brings the scales, every lane that read them has to release the stage, and otherwise one
// does.
__device__ __forceinline__ uint32_t releasing_lanes(const Parameters& p) { return p.scales_by_tma ? 1 : 32; }

// Adds this many chunks to the accumulators, and waits for the last MMA. A stage is released after the first
// batch of the next one, when its own MMAs are done.
template <class Traits>
__device__ __forceinline__ void mainloop(uint64_t first_x, bool releases, WeightReader<Traits>& weights,
                                         Pipeline<Traits>& pipeline, uint32_t chunks,
                                         float (&accumulators)[Traits::kAccumulators]) {
  constexpr int kBatch = Traits::kBatch, kStageMmas = Fp8Tiling::kStageK / 32, kChunkMmas = kChunkK / 32;
  uint32_t previous = 0;
  bool releases_previous = false;
  fence_accumulators(accumulators);
#pragma unroll 1
  do {
    const uint64_t x = first_x + pipeline.x_in_vectors();
#pragma unroll
    for (int first = 0; first < kChunkMmas; first += kBatch) {
      const int half = first / kStageMmas;
      if (first % kStageMmas == 0) barrier_wait(pipeline.full(half), pipeline.parity());
      if (first == 0) weights.read(pipeline.weights(), 0);
      uint4 a[kBatch];
      weights.unpack(a);
      if (first + kBatch < kChunkMmas) weights.read(pipeline.weights(), (first + kBatch) / 2);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        wgmma_async<__nv_fp8_e4m3>(accumulators, a[i],
                                   x + half * (Traits::kStageBytes / 16) + (first + i) % kStageMmas * 2);
      wgmma_commit();
      wgmma_wait<1>();
      if (first == 0) barrier_arrive(previous, releases_previous);
      if (first == kStageMmas) barrier_arrive(pipeline.empty(0), releases);
    }
    previous = pipeline.empty(1), releases_previous = releases;
    pipeline.advance();
  } while (--chunks);
  wgmma_wait<0>();
  fence_accumulators(accumulators);
  barrier_arrive(previous, releases);
}

template <class Traits>
__device__ __forceinline__ void consume(const Parameters& p, const Scheduler<Traits>& scheduler,
                                        uint32_t shared, int warp) {
  Pipeline<Traits> pipeline(p, shared);
  const uint64_t first_x = matrix_descriptor(shared + kStages, p.x_layout);
  const uint32_t chunks = first_chunk(p, cluster_rank() + 1) - first_chunk(p, cluster_rank());
  bool odd = false;
  scheduler.for_each_index([&](uint32_t) {
    const uint32_t lane = fresh_thread_index() % 32;
    const bool releases = lane < releasing_lanes(p);
    WeightReader<Traits> weights(p, shared + kTable, warp, lane);
    float accumulators[Traits::kAccumulators] = {};
    Totals<Traits> totals;
#pragma unroll 1
    for (uint32_t done = 0;; done += totals.kInterval) {
      mainloop(first_x, releases, weights, pipeline, min(totals.kInterval, chunks - done), accumulators);
      if (done + totals.kInterval >= chunks) break;
      totals.take_from(accumulators, done == 0);
    }
    totals.add_to(accumulators);
    named_barrier_wait(kScalesLoaded, 32 * Traits::kConsumerWarps + kScalesThreads);
    const TileScales<Traits>& scales = TileScales<Traits>::of(p, shared, odd);
    odd = !odd;
    RowRange rows = {0, scales.tile.m.size};
    if (p.split_k > 1) rows = reduce_cluster<Traits>(p, shared, rows.size, accumulators);
    TileStore<Traits>(p, scales, rows, shared, warp / 4).store(accumulators);
  });
}

template <int kTileM, int kTileN>
__global__ void __launch_bounds__(128 * (TileTraits<kTileM, kTileN>::kConsumers + 1), 1)
    nvfp4_fp8(const __grid_constant__ Parameters p, const __grid_constant__ TensorMaps maps) {
  using Traits = TileTraits<kTileM, kTileN>;
  extern __shared__ __align__(1024) uint8_t memory[];
  const uint32_t shared = shared_address(memory);
  const int warp = warp_index();

  if (warp < 4) fill_table(shared + kTable, threadIdx.x);
  if (warp == Traits::kConsumerWarps + 1 && elect_one())
    prefetch_tensor_map(maps.codes[0]), prefetch_tensor_map(maps.block_scales[0]),
        prefetch_tensor_map(maps.x);
  if (const uint32_t stage = threadIdx.x % 32; warp == Traits::kConsumerWarps && stage < p.stages) {
    barrier_init(shared + 16 * stage, 1);
    barrier_init(shared + 16 * stage + 8, Traits::kConsumerWarps * releasing_lanes(p));
    if (stage == 0) barrier_init(shared + kReductionBarrier, 1);
    fence_barrier_init(), fence_async_proxy();
  }
  const Scheduler<Traits> scheduler(p, reinterpret_cast<uint2*>(memory + p.group_table));
  __syncthreads();

  if (warp >= Traits::kConsumerWarps) {
    decrease_registers<Traits::kProducerRegisters>();
    if (warp == Traits::kConsumerWarps) produce(p, maps, scheduler, shared);
    if (warp > Traits::kConsumerWarps) load_scales(p, scheduler, shared);
  } else {
    increase_registers<Traits::kConsumerRegisters>();
    consume(p, scheduler, shared, warp);
  }
}

Preloaded<void (*)(Parameters, TensorMaps)> kernel_for(const Fp8Tiling& tiling) {
#define NVFP4_MATCH(M, N) \
  if (tiling.tile_m == M && tiling.tile_n == N) return preloaded<nvfp4_fp8<M, N>>();
  NVFP4_FP8_TILES(NVFP4_MATCH)
#undef NVFP4_MATCH
  return {};
}

Parameters parameters_for(const MatmulProblem& problem, Fp8Rows x, const Fp8Tiling& tiling) {
  const Fusion& fusion = problem.fusion;
  Parameters p = {};
  p.problem = problem;
  p.x_scales = x.scales;
  p.x_layout = kSwizzledLayout;
  p.sixteen = 16;
  p.grouped = problem.groups;
  p.gated = fusion.forms & kGated;
  p.dense_m_tiles = ceil_div(problem.m, tiling.tile_m);
  for (int i = 0; i < kMaxWeights; ++i) {
    p.first_n_tile[i] = p.n_tiles;
    if (i < fusion.results()) p.n_tiles += ceil_div(fusion.weights[i].n, tiling.tile_n >> p.gated);
  }
  const int chunks = ceil_div(problem.k, kChunkK);
  p.split_k = tiling.split_k;
  p.fragments_each = tiling.fragments_each();
  p.chunks_each = chunks / tiling.split_k;
  p.extra_chunks = chunks % tiling.split_k;
  p.stages = tiling.stages(problem.groups);
  p.weight_slots = kStages + p.stages * tiling.stage_bytes();
  p.weight_slots_end = p.slabs = kStages + tiling.pipeline_bytes(p.stages);
  p.tile_scales = p.slabs + tiling.consumers() * Fp8Tiling::kSlabBytes;
  p.group_table = tiling.shared_bytes(p.stages, 0);

  p.codes_by_tma = true;
  p.scales_by_tma = problem.k % kChunkK == 0;
  p.stores_vectors = is_aligned(fusion.residual.data, 16);
  for (int i = 0; i < fusion.weight_count; ++i) {
    const Weight& w = fusion.weights[i];
    p.codes_by_tma &= is_aligned(w.codes, 16);
    p.scales_by_tma &= p.codes_by_tma && is_aligned(w.block_scales, 16);
    p.stores_vectors &= w.n % 8 == 0 && is_aligned(w.epilogue.y, 16);
  }
  const bool plain_gate = fusion.activation == Activation::kSilu && !fusion.residual.data;
  p.stores_rounded = p.stores_vectors && problem.epilogue.y_type == DType::kBF16 &&
                     (!p.gated || plain_gate) &&
                     (!fusion.residual.data || fusion.residual.type == DType::kBF16);
  return p;
}

cudaError_t make_tensor_maps(const Parameters& p, Fp8Rows x, const Fp8Tiling& tiling, TensorMaps* maps) {
  const MatmulProblem& problem = p.problem;
  auto make = [](const void* base, uint64_t rows, uint64_t pitch, uint32_t box_rows, uint32_t box_bytes,
                 CUtensorMap* map) {
    return make_tensor_map({base, {pitch, rows, 1}, {pitch, pitch}, {box_bytes, box_rows, 1}}, map);
  };
  if (auto status = make(x.values, problem.m, problem.k, tiling.tile_m, Fp8Tiling::kStageK, &maps->x))
    return status;
  maps->codes[0] = maps->block_scales[0] =
      maps->x;  // The kernel prefetches these even where it does not use them.
  for (int i = 0; i < problem.fusion.weight_count && p.codes_by_tma; ++i) {
    const Weight& w = problem.fusion.weights[i];
    const int64_t rows = int64_t{std::max(problem.groups - 1, 0)} * w.group_rows + w.n,
                  half = tiling.tile_n / 2;
    if (auto status = make(w.codes, rows, problem.k / 2, half, kChunkCodeBytes, &maps->codes[i]))
      return status;
    if (!p.scales_by_tma) continue;
    if (auto status =
            make(w.block_scales, rows, problem.k / 16, half, kChunkScaleBytes, &maps->block_scales[i]))
      return status;
  }
  return cudaSuccess;
}

}  // namespace
}  // namespace fp8

cudaError_t load_fp8() { return load_listed_kernels(); }

cudaError_t launch_fp8(const MatmulProblem& problem, Fp8Rows x, const Fp8Tiling& tiling,
                       cudaStream_t stream) {
  using namespace fp8;
  const Parameters p = parameters_for(problem, x, tiling);
  TensorMaps maps;
  if (auto status = make_tensor_maps(p, x, tiling, &maps)) return status;
  LaunchShape shape = {dim3(tiling.split_k, tiling.clusters), dim3(128 * (tiling.consumers() + 1)),
                       tiling.shared_bytes(p.stages, problem.groups), tiling.split_k};
  shape.overlaps_previous = true;
  return launch(kernel_for(tiling), shape, stream, p, maps);
}

}  // namespace nvfp4
