// y = x * dequantize(w)^T + bias on Hopper's warpgroup MMA, dense or grouped.
//
// Weights are unpacked straight into the MMA's A registers. Tokens are its columns, which it reads from
// shared memory.
//
//   who        owns                                                                     in wgmma_*.cuh
//   cluster    a tile of `tokens` rows of x by `warpgroups` x 64 weight rows; without   schedule
//              split K, tile after tile
//   block      an even share of the tile's K
//   producer   one warp, which keeps a ring of stages full, across tiles too            producer
//   consumer   warp w: weight rows 16w to 16w + 15. In a tile of 64 rows, the           operands, epilogue
//              warpgroups have the same rows and take turns at the chunks
#include "kernels/launch.cuh"
#include "kernels/tensor_core.h"
#include "kernels/wgmma_epilogue.cuh"
#include "kernels/wgmma_operands.cuh"
#include "kernels/wgmma_producer.cuh"

namespace nvfp4 {
namespace wgmma {
namespace {

// Tells the producer that one more warp is done with this stage.
__device__ __forceinline__ void release(const Parameters& p, uint32_t ring, uint32_t stage,
                                        bool active = true) {
  barrier_arrive(stage_barriers(ring, stage) + kEmpty, active & (threadIdx.x % 32 < releasing_lanes(p)));
}

template <class S>
__device__ __forceinline__ uint32_t turn_of(uint32_t warp) {
  return S::kTurns > 1 ? warp / S::kRowWarps : 0;
}

// Adds this warp's share of K to `sums`. Returns the last stage, which without turns is still to be released.
template <class T, class S>
__device__ __forceinline__ uint32_t multiply(const Parameters& p, uint32_t ring, int warp, Cursor& at,
                                             float (&sums)[S::kSums]) {
  constexpr uint32_t kNone = ~0u;
  constexpr int kChunkBlocks = kChunkK / 16, kStageBlocks = S::kStageK / 16;
  const uint32_t lane = threadIdx.x % 32, turn = turn_of<S>(warp);
  const uint64_t first_x = operand_at(ring, p.x_layout);
  Weights<T, S> weights((warp - turn * S::kRowWarps) * 16 + lane / 4 * 2, lane % 4);
  auto read = [&](Cursor cursor, int block) {
    weights.read(ring + p.chunk_ring + cursor.chunk_slot * S::kChunkBytes, block);
  };
  auto await = [&](Cursor cursor) {
    barrier_wait(stage_barriers(ring, cursor.stage) + (S::kReordersX ? kReordered : kFull), cursor.parity);
  };

  uint32_t held = kNone, chunks = ceil_div<uint32_t>(chunk_count(p) - turn, S::kTurns);
  if (S::kReadsAhead) await(at), read(at, 0);
#pragma unroll 1
  do {
    --chunks;
#pragma unroll
    for (int part = 0; part < S::kParts; ++part) {
      const Cursor here = at;
      const uint64_t x = first_x + here.stage * (S::kStageBytes / 16);
      if (part || !S::kReadsAhead) await(here);
      at.next_stage(p, S::kTurns);
#pragma unroll
      for (int first = 0; first < kStageBlocks; first += S::kBatch) {
        const int block = part * kStageBlocks + first, next_block = (block + S::kBatch) % kChunkBlocks;
        uint32_t a[2][2 * S::kBatch];
        if (!S::kReadsAhead) read(here, block);
        weights.unpack(block, a);
        if (!next_block) at.next_chunk(p, S::kTurns);
        if (S::kReadsAhead) {
          const Cursor next = next_block || chunks ? at : here;  // The last chunk is read again, unused.
          if (!next_block) await(next);
          read(next, next_block);
        }
        wgmma_fence();
#pragma unroll
        for (int b = 0; b < S::kBatch; ++b) {
          const int byte = (first + b) / 4 * S::kBoxBytes + (first + b) % 4 * 32;
          wgmma_add<T>(sums, {a[0][2 * b], a[1][2 * b], a[0][2 * b + 1], a[1][2 * b + 1]}, x + byte / 16);
        }
        wgmma_commit();
        wgmma_wait<1>();
        if constexpr (S::kTurns > 1) {
          // Each turn holds a stage, which leaves few on their way. The other turns fill this wait.
          if (!next_block) wgmma_wait<0>(), release(p, ring, here.stage);
        } else if (first == 0) {
          release(p, ring, held, part || held != kNone);  // The stage before has now been read.
        }
      }
      held = here.stage;
    }
  } while (chunks);
  return held;
}

template <class T, class S>
__device__ __forceinline__ void consume(const Parameters& p, const Schedule<S>& schedule, uint32_t ring,
                                        int warp) {
  const uint32_t turn = turn_of<S>(warp);
  Cursor at = {turn, turn};
  schedule.for_each_tile([&](Tile tile) {
    const Team team(p, warp);
    prefetch_affine(p.problem, tile.tokens.group, tile.first_row + team.source(p) * 16 + threadIdx.x % 16);

    float sums[S::kSums] = {};
    fence_sums(sums);
    const uint32_t held = multiply<T, S>(p, ring, warp, at, sums);
    const Writer<T> writer(p, tile, team.source(p));
    wgmma_wait<0>();
    fence_sums(sums);
    if (S::kTurns > 1 && !merge_turns<S>(ring, warp, sums)) return;
    if (S::kTurns > 1 || p.split > 1) return exchange_and_write<T, S>(p, tile, team, writer, ring, sums);
    release(p, ring, held);
    writer.template write<S::kSums / 4>(0, 1, S::kSums / 4, [&](int i) { return fragment(sums, i); });
  });
}

// Warp s sets up stage s: one thread would take a third of a microsecond over them all.
template <class S>
__device__ __forceinline__ void init_barriers(const Parameters& p, uint32_t ring, int warp) {
  if (warp >= WgmmaTiling::kMaxStages || !elected()) return;
  const uint32_t barriers = stage_barriers(ring, warp);
  barrier_init(barriers + kFull, 1);
  barrier_init(barriers + kEmpty, S::kRowWarps * releasing_lanes(p));
  if (S::kReordersX) barrier_init(barriers + kReordered, kReorderingWarps);
  if (warp == 0) barrier_init(inbox_barrier(ring), S::kRowWarps);
  publish_barriers(), publish_to_mma();
}

template <class T, int kTokens, int kWarpgroups>
__global__ void __launch_bounds__(128 * (Shape<kTokens, kWarpgroups>::kConsumers + 1), 1)
    nvfp4_wgmma(const __grid_constant__ Parameters p, const __grid_constant__ TensorMaps maps) {
  using S = Shape<kTokens, kWarpgroups>;
  extern __shared__ __align__(WgmmaTiling::kAlignment) uint8_t memory[];
  const uint32_t ring = shared_address(memory) + WgmmaTiling::kAlignment;
  const int warp = warp_index();

  if (warp == S::kWarps + 1 && elected()) {
    prefetch_tensor_map(maps.codes), prefetch_tensor_map(maps.block_scales), prefetch_tensor_map(maps.x);
  }
  init_barriers<S>(p, ring, warp);
  const Schedule<S> schedule(p, reinterpret_cast<uint2*>(memory + p.group_table));
  if (warp == 0) request_first_stage(p, maps, schedule, ring);
  __syncthreads();

  if (warp >= S::kWarps) {
    keep_registers<S::kProducerRegisters>();
    if (warp == S::kWarps) {
      produce<S>(p, maps, schedule, ring);
    } else if constexpr (S::kReordersX) {
      reorder<S>(p, schedule, ring, warp - S::kWarps - 1);
    }
  } else {
    take_registers<S::kConsumerRegisters>();
    consume<T, S>(p, schedule, ring, warp);
  }
}

template <class T>
auto kernel_for(const WgmmaTiling& tiling) -> void (*)(Parameters, TensorMaps) {
#define NVFP4_MATCH(TOKENS, WARPGROUPS) \
  if (tiling.tokens == TOKENS && tiling.warpgroups == WARPGROUPS) return nvfp4_wgmma<T, TOKENS, WARPGROUPS>;
  NVFP4_WGMMA_TILES(NVFP4_MATCH)
#undef NVFP4_MATCH
  return nullptr;
}

Parameters parameters_for(const MatmulProblem& problem, const WgmmaTiling& tiling, int stages) {
  const int64_t chunks = ceil_div<int64_t>(problem.k, kChunkK);
  Parameters p = {};
  p.problem = problem;
  p.x_layout = kSwizzledLayout;
  p.terms = terms_of(problem.x_type);
  p.tile_tokens = tiling.tokens / p.terms;
  p.dense_token_tiles = ceil_div<int64_t>(problem.m, p.tile_tokens);
  p.row_tiles = ceil_div<int64_t>(problem.n, tiling.rows());
  p.chunks_each = chunks / tiling.split;
  p.extra_chunks = chunks % tiling.split;
  p.split = tiling.split;
  p.stages = stages;
  p.chunk_slots = tiling.chunk_slots(stages);
  p.chunk_ring = stages * tiling.x_stage_bytes();
  p.group_table = tiling.shared_bytes(stages, 0);
  p.grouped = problem.group_sizes;
  p.boxed_scales = problem.k % kChunkK == 0;
  return p;
}

cudaError_t make_tensor_maps(const Parameters& p, const WgmmaTiling& tiling, TensorMaps* maps) {
  const MatmulProblem& problem = p.problem;
  const uint64_t n = problem.n, x_rows = problem.m * p.terms, x_pitch = problem.k * 2,
                 groups = problem.groups;
  const uint32_t tokens = tiling.tokens, rows = tiling.rows(), lines = tiling.stage_k() * 2 / kLineBytes;
  // The layers of x are its columns, a line at a time, so that a stage is one box.
  const Boxes x = {problem.x,
                   {kLineBytes, x_rows, x_pitch / kLineBytes},
                   {x_pitch, kLineBytes},
                   {kLineBytes, tokens, lines}};
  auto weights = [&](const uint8_t* base, uint64_t pitch, uint32_t chunk_bytes) {
    return Boxes{base, {pitch, n, groups}, {pitch, pitch * n}, {chunk_bytes, rows, 1}};
  };
  const Boxes codes = weights(problem.codes, problem.k / 2, kChunkCodeBytes);
  const Boxes scales = weights(problem.block_scales, problem.k / 16, kChunkScaleBytes);
  if (auto status = make_tensor_map(x, &maps->x)) return status;
  if (auto status = make_tensor_map(codes, &maps->codes)) return status;
  // Even unused, this one is prefetched.
  return make_tensor_map(p.boxed_scales ? scales : codes, &maps->block_scales);
}

}  // namespace
}  // namespace wgmma

cudaError_t launch_wgmma(const MatmulProblem& problem, const WgmmaTiling& tiling, cudaStream_t stream) {
  using namespace wgmma;
  const int groups = problem.group_sizes ? problem.groups : 0, stages = tiling.stages(groups);
  const Parameters p = parameters_for(problem, tiling, stages);
  TensorMaps maps;
  if (auto status = make_tensor_maps(p, tiling, &maps)) return status;

  const auto kernel =
      problem.x_type == DType::kF16 ? kernel_for<__half>(tiling) : kernel_for<__nv_bfloat16>(tiling);
  const Grid grid = {dim3(tiling.split, tiling.clusters), tiling.split, dim3(128 * (tiling.consumers() + 1)),
                     tiling.shared_bytes(stages, groups)};
  return launch_clusters(kernel, grid, stream, p, maps);
}

}  // namespace nvfp4
