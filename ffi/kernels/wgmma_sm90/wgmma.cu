// y = epilogue(x * w^T) on Hopper's warpgroup MMA, dense or grouped, with every fused form but the norm.
//
// The weights are unpacked straight into the MMA's A registers. x is its B operand, which it reads from
// shared memory.
//
//   who         owns                                                                   in
//   cluster     a tile_m x tile_n tile of y; without split-K, tile after tile          schedule.cuh
//   block       an even share of the tile's K                                          split_k.cuh
//   producer    one warp, which keeps the pipeline full, across tiles too              producer.cuh
//   warpgroup   a strip of 64 n. Where tile_n is 64, they interleave chunks of K       operands.cuh
//   its warp w  n = 16w to 16w + 15 of the strip; gated, 8 of gate and 8 of up         store.cuh
//
// Groups have kernels of their own. A short call is mostly prologue and epilogue, so it pays for each
// instruction there, and the largest tiles have no registers for both.
#include <random>

#include "kernels/common/launch.cuh"
#include "kernels/wgmma_sm90/operands.cuh"
#include "kernels/wgmma_sm90/producer.cuh"
#include "kernels/wgmma_sm90/reorder.cuh"
#include "kernels/wgmma_sm90/split_k.cuh"
#include "kernels/wgmma_sm90/store.cuh"

namespace nvfp4 {
namespace wgmma {
namespace {

// Tells the producer that one more warp is done with this stage.
__device__ __forceinline__ void release(const Parameters& p, uint32_t buffers, uint32_t stage,
                                        bool active = true) {
  barrier_arrive(stage_barriers(buffers, stage) + kEmpty, active & (threadIdx.x % 32 < releasing_lanes(p)));
}

// Adds the next `chunks` to `accumulators`. Returns the last stage, which may still have MMAs reading it.
template <class Traits>
__device__ __forceinline__ uint32_t mainloop(const Parameters& p, uint32_t buffers, uint32_t row,
                                             uint32_t chunks, PipelineState& state,
                                             float (&accumulators)[Traits::kAccumulators]) {
  using T = typename Traits::T;
  constexpr uint32_t kNone = ~0u;
  constexpr int kChunkBlocks = kChunkK / 16, kStageBlocks = Traits::kStageK / 16, kBatch = Traits::kBatch;
  // A stage is released one batch into the next. But warpgroups that interleave each hold a stage, which
  // leaves few in flight, so they wait for its last batch and release it at once. The others hide that wait.
  constexpr bool kDrains = Traits::kKWarpgroups > 1;
  const uint64_t first_x = matrix_descriptor(buffers, p.x_layout);
  WeightReader<T, Traits> weights(row, threadIdx.x % 4);
  auto read = [&](PipelineState at, int block) {
    weights.read(buffers + p.weight_buffers + at.chunk_slot * Traits::kChunkBytes, block);
  };
  auto wait = [&](PipelineState at) {
    barrier_wait(stage_barriers(buffers, at.stage) + (Traits::kReordersX ? kReordered : kFull), at.parity);
  };

  uint32_t held = kNone;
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

// Reduces a warp's accumulators with those of its peers, and stores its part of y. A TileStore that is not
// prepared yet is made while the partial sums travel.
template <class Traits, class MakeStore>
__device__ __forceinline__ void reduce_and_store(const Parameters& p, const ReduceScatter<Traits>& scatter,
                                                 uint32_t buffers, MakeStore make_store,
                                                 const float (&accumulators)[Traits::kAccumulators]) {
  const bool clustered = in_cluster<Traits>(p);
  clustered ? scatter.send_in_cluster(buffers, accumulators) : scatter.send_in_scratch(accumulators);
  TileStore<Traits> tile_store = make_store();
  clustered ? scatter.wait_in_cluster(buffers) : scatter.wait_in_scratch();
  if (p.split_k == 2 && tile_store.has_unrolled_words()) {
    constexpr int kBatches = ReduceScatter<Traits>::kPairBatches;
    return tile_store.template store_unrolled_words<kBatches>(
        [&](int i) { return scatter.sum_in_pair(buffers, i); });
  }
#pragma unroll 1
  for (uint32_t batch = scatter.first_batch(); batch < scatter.end_batch(); ++batch) {
    float4 sums[Traits::kFragmentBatch];
    clustered ? scatter.template sum<true>(buffers, batch, sums)
              : scatter.template sum<false>(buffers, batch, sums);
    tile_store.store_batch(sums);
  }
}

template <class Traits>
__device__ __forceinline__ void consume(const Parameters& p, const Scheduler<Traits>& scheduler,
                                        uint32_t buffers, uint32_t warp) {
  constexpr bool kInterleaves = Traits::kKWarpgroups > 1;
  const uint32_t k_warpgroup = kInterleaves ? warp / 4 : 0, slot = kInterleaves ? 0 : warp / 4;
  PipelineState state = {k_warpgroup, k_warpgroup};
#pragma unroll 1
  for (uint32_t index = blockIdx.y; scheduler.has(index); index += gridDim.y) {
    const Tile tile = scheduler[index];
    // Only a tile of the tail leaves a warpgroup out, or stops it early, and none comes after that.
    if (slot >= tile.own + tile.shared) return;
    const bool splits = kInterleaves || slot >= tile.own;
    if (splits && !in_cluster<Traits>(p)) ReduceScatter<Traits>(p, tile, warp).prefetch_flags();
    if (has_receive_buffer<Traits>(p)) ReduceScatter<Traits>(p, tile, warp).meet_cluster(buffers);
    const LaneColumns columns(p, tile, slot, warp);
    if (!Traits::kPreparesStore) prefetch_epilogue(p, tile, columns);
    if (p.forms & kResidual) {
      // That of a large tile would delay the first stage.
      if (Traits::kFragments >= 16) barrier_wait(stage_barriers(buffers, state.stage) + kFull, state.parity);
      prefetch_residual(p, tile, columns);
    }

    float accumulators[Traits::kAccumulators] = {};
    auto multiply = [&] {
      const uint32_t chunks =
          splits ? ceil_div(tile.shared_chunks(p) - k_warpgroup, Traits::kKWarpgroups) : p.chunks;
      fence_accumulators(accumulators);
      return mainloop<Traits>(p, buffers, lane_row(p, tile, slot, warp), chunks, state, accumulators);
    };
    auto drain = [&](uint32_t held) {
      wgmma_wait<0>();
      fence_accumulators(accumulators);
      if (!kInterleaves) release(p, buffers, held);
    };
    // A tile whose K is split is a block's last.
    if constexpr (Traits::kPreparesStore) {
      const ReduceScatter<Traits> scatter(p, tile, warp);
      TileStore<Traits> store(p, tile, columns, splits ? scatter.first_batch() : 0);
      drain(multiply());
      if (splits) return reduce_and_store(p, scatter, buffers, [&] { return store; }, accumulators);
      store.store(accumulators);
    } else {
      __syncwarp();
      if (elect_one()) kept_tile(buffers, warp) = tile;
      const uint32_t held = multiply();
      __syncwarp();
      const Tile kept = kept_tile(buffers, warp);
      drain(held);
      const LaneColumns kept_columns(p, kept, slot, from_here(warp));
      if (kInterleaves || (!Traits::kGrouped && slot >= kept.own)) {
        const ReduceScatter<Traits> scatter(p, kept, from_here(warp));
        auto make_store = [&] { return TileStore<Traits>(p, kept, kept_columns, scatter.first_batch()); };
        return reduce_and_store(p, scatter, buffers, make_store, accumulators);
      }
      TileStore<Traits>(p, kept, kept_columns, 0).store(accumulators);
    }
  }
}

// The block's first twelve warps share this out: one thread would take a third of a microsecond over it.
template <class Traits>
__device__ __forceinline__ void set_up(const Parameters& p, const TensorMaps& maps, uint32_t buffers,
                                       int warp) {
  if (!elect_one()) return;
  if (warp < WgmmaTiling::kMaxStages) {
    const uint32_t barriers = stage_barriers(buffers, warp);
    barrier_init(barriers + kFull, 1);
    barrier_init(barriers + kEmpty, Traits::kNWarps * releasing_lanes(p));
    if (Traits::kReordersX)
      barrier_init(barriers + kReordered, kReorderingWarps * reordering_lanes<Traits>(p));
    if (warp == 0) barrier_init(reduction_barrier(buffers), Traits::kConsumerWarps);
    fence_barrier_init(), fence_async_proxy();
  } else if (const int i = warp - WgmmaTiling::kMaxStages; i < kMaxWeights) {
    if (i == kMaxWeights - 1) prefetch_tensor_map(maps.x);
    const TensorMaps::Weight& weight = maps.weights[p.prefetched_maps[i]];
    prefetch_tensor_map(weight.codes), prefetch_tensor_map(weight.block_scales);
  }
}

template <class T, int kTileM, int kTileN, bool kGrouped>
__global__ void __launch_bounds__(TileTraits<T, kTileM, kTileN, kGrouped>::kThreads, 1)
    nvfp4_wgmma(const __grid_constant__ Parameters p, const __grid_constant__ TensorMaps maps) {
  using Traits = TileTraits<T, kTileM, kTileN, kGrouped>;
  extern __shared__ __align__(WgmmaTiling::kAlignment) uint8_t memory[];
  const uint32_t buffers = shared_address(memory) + WgmmaTiling::kAlignment;
  const int warp = warp_index();

  set_up<Traits>(p, maps, buffers, warp);
  const Scheduler<Traits> scheduler(p, reinterpret_cast<uint2*>(memory + p.group_table));
  if (kGrouped && !scheduler.has(blockIdx.y)) return;
  if (!kGrouped) __syncthreads();  // The table of groups has its own.

  // This is half a microsecond sooner than the producer could.
  if (warp == 0) TileLoader<Traits>(p, maps, buffers, scheduler[blockIdx.y]).load({}, 0, 0);
  if (has_receive_buffer<Traits>(p)) cluster_arrive();

  // The register holds the start of shared memory, since racecheck misreads a barrier at a negative offset.
  auto held_buffers = [&] { return in_register(shared_address(memory)) + WgmmaTiling::kAlignment; };
  if (warp >= Traits::kConsumerWarps) {
    decrease_registers<Traits::kProducerRegisters>();
    if (warp == Traits::kConsumerWarps) {
      produce<Traits>(p, maps, scheduler, Traits::kChunkStages == 1 ? held_buffers() : buffers);
    } else if constexpr (Traits::kReordersX) {
      reorder<Traits>(p, scheduler, buffers, warp - Traits::kConsumerWarps - 1);
    }
  } else {
    __syncwarp();
    increase_registers<Traits::kConsumerRegisters>();
    consume<Traits>(p, scheduler, Traits::kPreparesStore ? held_buffers() : buffers,
                    in_register(from_here(threadIdx.x) / 32));
  }
}

template <class T>
Preloaded<void (*)(Parameters, TensorMaps)> kernel_for(const WgmmaTiling& tiling, bool grouped) {
#define NVFP4_MATCH(M, N)                                                             \
  if (tiling.tile_m == M && tiling.tile_n == N)                                       \
    return grouped ? preloaded<nvfp4_wgmma<T, M, N, WgmmaTiling{M, N}.can_group()>>() \
                   : preloaded<nvfp4_wgmma<T, M, N, false>>();
  NVFP4_WGMMA_TILES(NVFP4_MATCH)
#undef NVFP4_MATCH
  return {};
}

Stores stores_for(const MatmulProblem& problem) {
  const Fusion& f = problem.fusion;
  auto all_pairs_of = [&](DType type) {
    return std::all_of(f.weights, f.weights + f.weight_count, [&](const Weight& w) {
      return w.epilogue.y_type == type && w.n % 2 == 0 && is_aligned(w.epilogue.y, 2 * size_of(type));
    });
  };
  if (all_pairs_of(DType::kF32)) return f.residual.data ? Stores::kElements : Stores::kFloatPairs;
  const bool residual_fits =
      !f.residual.data || (f.residual.type == problem.x_type && is_aligned(f.residual.data, 4));
  return all_pairs_of(problem.x_type) && residual_fits ? Stores::kWords : Stores::kElements;
}

Unrolled unrolled_for(const Parameters& p) {
  const bool gated = p.forms & kGated, residual = p.forms & kResidual;
  if (p.stores == Stores::kFloatPairs && !gated) return Unrolled::kFloatPairs;
  if (p.stores != Stores::kWords) return Unrolled::kNone;
  if (!gated) return residual ? Unrolled::kWordsWithResidual : Unrolled::kWords;
  return residual || p.problem.fusion.activation == Activation::kGelu ? Unrolled::kNone
                                                                      : Unrolled::kGatedWords;
}

// See ReduceScatter.
uint64_t raised_flag() {
  static const uint64_t value = [] {
    std::random_device random;
    return std::uniform_int_distribution<uint64_t>(1)(random);
  }();
  return value;
}

Parameters parameters_for(const MatmulProblem& problem, const WgmmaTiling& tiling, int stages,
                          void* scratch) {
  const Fusion& f = problem.fusion;
  Parameters p = {};
  p.problem = problem;
  p.forms = f.forms;
  p.x_layout = kSwizzledLayout;
  p.terms = terms_of(problem.x_type);
  p.tile_rows = tiling.tile_m / p.terms;
  p.dense_m_tiles = ceil_div(problem.m, p.tile_rows);
  p.strip_columns = f.forms & kGated ? kStripRows / 2 : kStripRows;
  std::fill(std::begin(p.first_tile), std::end(p.first_tile), UINT32_MAX);
  for (int i = 0; i < f.results(); ++i) {
    const auto cut = tiling.cut(p.dense_m_tiles, int64_t{f.weights[i].n} * (kStripRows / p.strip_columns));
    if (i) p.first_tile[i - 1] = p.n_tiles;
    p.n_tiles += cut.whole_tiles;
    p.tail_tiles = cut.tail_tiles * p.dense_m_tiles;
  }
  p.tail_own = tiling.tail_own;
  p.tail_shared = tiling.tail_shared;
  p.split_k = tiling.split_k;
  p.ranks = tiling.ranks();
  p.rank_reciprocal = ceil_div(1 << 15, p.ranks);
  p.chunks = ceil_div(problem.k, kChunkK);
  p.chunks_each = p.chunks / p.ranks;
  p.extra_chunks = p.chunks % p.ranks;
  p.two_rows = p.terms == 1 && !(f.forms & kGated);
  p.peer_batches = tiling.peer_batches();
  p.scratch = static_cast<uint8_t*>(scratch);
  p.block_scratch_bytes = tiling.scratch_bytes() / tiling.clusters;
  p.raised = raised_flag();
  p.stages = stages;
  p.chunk_slots = tiling.chunk_slots(stages);
  p.weight_buffers = stages * tiling.x_stage_bytes();
  p.received = tiling.has_receive_buffer() ? tiling.pipeline_bytes(stages) : 0;
  p.group_table = tiling.shared_bytes(stages, 0);
  p.m = problem.m;
  p.scales_by_tma =
      problem.k % kChunkK == 0 && std::all_of(f.weights, f.weights + f.weight_count,
                                              [](const Weight& w) { return is_aligned(w.block_scales, 16); });
  p.stores = stores_for(problem);
  p.unrolled = unrolled_for(p);
  const int first_maps = p.n_tiles ? 0 : p.tail_own ? kOwnMaps : kSharedMaps;
  for (int i = 0; i < kMaxWeights; ++i) p.prefetched_maps[i] = first_maps + std::min(i, f.weight_count - 1);
  if (p.tail_shared) p.prefetched_maps[2] = kSharedMaps;
  constexpr float kLog2E = 1.44269504f;
  p.gate_linear = -kLog2E * (f.activation == Activation::kSilu ? 1 : kGeluLinear);
  p.gate_cubic = -kLog2E * (f.activation == Activation::kSilu ? 0 : kGeluCubic);
  return p;
}

// The kernel prefetches the maps of x and of the scales even where it does not use them.
cudaError_t make_tensor_maps(const Parameters& p, const WgmmaTiling& tiling, TensorMaps* maps) {
  const MatmulProblem& problem = p.problem;
  const Fusion& f = problem.fusion;
  const uint64_t k = problem.k, x_rows = (f.gather ? f.x_rows : problem.m) * p.terms;
  const uint64_t matrices = problem.groups ? problem.groups : 1;
  // The outer dimension of x runs along K, a line at a time, so that a stage is one box.
  const TensorLayout x = {problem.x,
                          {kLineBytes, x_rows, 2 * k / kLineBytes},
                          {2 * k, kLineBytes},
                          {kLineBytes, uint32_t(tiling.tile_m), uint32_t(tiling.stage_lines())}};
  if (auto status = make_tensor_map(x, &maps->x)) return status;
  const std::pair<uint32_t, int> boxes[] = {
      {0, tiling.n_warpgroups()}, {kOwnMaps, tiling.tail_own}, {kSharedMaps, tiling.tail_shared}};
  for (const auto& [first, strips] : boxes) {
    const uint32_t rows = strips * p.strip_columns;
    for (int i = 0; rows && i < f.weight_count; ++i) {
      const Weight& w = f.weights[i];
      auto layout = [&](const uint8_t* base, uint64_t pitch, uint32_t chunk_bytes) {
        return TensorLayout{
            base, {pitch, uint64_t(w.n), matrices}, {pitch, pitch * w.group_rows}, {chunk_bytes, rows, 1}};
      };
      const TensorLayout codes = layout(w.codes, k / 2, kChunkCodeBytes);
      const TensorLayout scales = layout(w.block_scales, k / 16, kChunkScaleBytes);
      TensorMaps::Weight& to = maps->weights[first + i];
      if (auto status = make_tensor_map(codes, &to.codes)) return status;
      if (auto status = make_tensor_map(p.scales_by_tma ? scales : codes, &to.block_scales)) return status;
    }
  }
  return cudaSuccess;
}

}  // namespace
}  // namespace wgmma

cudaError_t load_wgmma() { return load_listed_kernels(); }

cudaError_t launch_wgmma(const MatmulProblem& problem, const WgmmaTiling& tiling, void* scratch,
                         cudaStream_t stream) {
  using namespace wgmma;
  const int stages = tiling.stages(problem.groups);
  const Parameters p = parameters_for(problem, tiling, stages, scratch);
  TensorMaps maps;
  if (auto status = make_tensor_maps(p, tiling, &maps)) return status;

  const auto kernel = problem.x_type == DType::kF16 ? kernel_for<__half>(tiling, problem.groups)
                                                    : kernel_for<__nv_bfloat16>(tiling, problem.groups);
  const uint32_t tiles = problem.groups ? UINT32_MAX : p.dense_m_tiles * p.n_tiles + p.tail_tiles;
  const LaunchShape shape = {dim3(tiling.split_k, std::min<uint32_t>(tiling.clusters, tiles)),
                             dim3(128 * (tiling.consumers() + 1)),
                             tiling.shared_bytes(stages, problem.groups), tiling.split_k};
  return launch(kernel, shape, stream, p, maps);
}

}  // namespace nvfp4
