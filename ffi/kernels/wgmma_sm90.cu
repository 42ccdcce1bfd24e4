// y = x * dequantize(w)^T + bias on Hopper's warpgroup MMA, dense or grouped.
//
// Weights are unpacked straight into the MMA's A registers. Tokens are its columns, which it reads from
// shared memory.
//
//   who        owns                                                                     in wgmma_*.cuh
//   cluster    a tile of `tokens` rows of x by `warpgroups` x 64 weight rows; without   schedule
//              split K, tile after tile
//   block      an even share of the tile's K; or, with multicast, one of two tiles
//              that share x
//   producer   one warp, which keeps a ring of stages full, across tiles too            producer
//   consumer   warp w: weight rows 16w to 16w + 15                                      operands, epilogue
#include "kernels/launch.cuh"
#include "kernels/tensor_core.h"
#include "kernels/wgmma_epilogue.cuh"
#include "kernels/wgmma_operands.cuh"
#include "kernels/wgmma_producer.cuh"

namespace nvfp4 {
namespace wgmma {
namespace {

// Tells the producers that fill a stage that one more warp is done with it. With multicast, its second lane
// tells the other block's.
class Release {
 public:
  __device__ Release(const Parameters& p, uint32_t ring) {
    const uint32_t lane = threadIdx.x % 32;
    ring_ = in_block(ring, rank() ^ (p.paired & lane));
    arrives_ = lane < p.releasing_lanes;
  }

  __device__ __forceinline__ void operator()(uint32_t stage, bool active = true) const {
    barrier_arrive_remote(stage_barriers(ring_, stage) + kEmpty, active & arrives_);
  }

 private:
  uint32_t ring_;
  bool arrives_;
};

// Adds this block's share of K to `sums`. Returns the last stage, which is still to be released.
template <class T, class S>
__device__ __forceinline__ uint32_t multiply(const Parameters& p, uint32_t ring, int warp, Cursor& at,
                                             const Release& release, float (&sums)[S::kSums]) {
  constexpr uint32_t kNone = ~0u;
  constexpr int kChunkBlocks = kChunkK / 16, kStageBlocks = S::kStageK / 16;
  const uint32_t lane = threadIdx.x % 32;
  const uint64_t first_x = operand_at(ring, p.x_layout);
  Weights<T, S> weights(warp * 16 + lane / 4 * 2, lane % 4);
  auto read = [&](Cursor cursor, int block) {
    weights.read(ring + p.chunk_ring + cursor.chunk_slot * S::kChunkBytes, block);
  };
  auto await = [&](Cursor cursor) {
    barrier_wait(stage_barriers(ring, cursor.stage) + (S::kReordersX ? kReordered : kFull), cursor.parity);
  };

  uint32_t held = kNone, chunks = chunk_count(p);
  if (S::kReadsAhead) await(at), read(at, 0);
#pragma unroll 1
  do {
    --chunks;
#pragma unroll
    for (int part = 0; part < S::kParts; ++part) {
      const Cursor here = at;
      const uint64_t x = first_x + here.stage * (S::kStageBytes / 16);
      if (part || !S::kReadsAhead) await(here);
      at.next_stage(p);
#pragma unroll
      for (int first = 0; first < kStageBlocks; first += S::kBatch) {
        const int block = part * kStageBlocks + first, next_block = (block + S::kBatch) % kChunkBlocks;
        uint32_t a[2][2 * S::kBatch];
        if (!S::kReadsAhead) read(here, block);
        weights.unpack(block, a);
        if (!next_block) at.next_chunk(p);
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
        if (first == 0) release(held, part || held != kNone);  // The stage before has now been read.
      }
      held = here.stage;
    }
  } while (chunks);
  return held;
}

template <class T, class S>
__device__ __forceinline__ void consume(const Parameters& p, const Schedule<S>& schedule, uint32_t ring,
                                        int warp) {
  const Release release(p, ring);
  Cursor at;
  schedule.for_each_tile([&](Tile tile) {
    const Team team(p, warp);
    prefetch_affine(p.problem, tile.tokens.group, tile.first_row + team.source(p) * 16 + threadIdx.x % 16);

    float sums[S::kSums] = {};
    fence_sums(sums);
    const uint32_t held = multiply<T, S>(p, ring, warp, at, release, sums);
    const Writer<T> writer(p, tile, team.source(p));
    wgmma_wait<0>();
    fence_sums(sums);
    auto fragment = [&](int i) {
      return float4{sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
    };
    if (p.split > 1) return exchange_and_write<T, S>(p, tile, team, writer, ring, fragment);
    release(held);
    writer.template write<S::kSums / 4>(0, 1, S::kSums / 4, fragment);
  });
}

// Warp s sets up stage s: one thread would take a third of a microsecond over them all.
template <class S>
__device__ __forceinline__ void init_barriers(const Parameters& p, uint32_t ring, int warp) {
  if (warp >= WgmmaTiling::kMaxStages || !elected()) return;
  const uint32_t barriers = stage_barriers(ring, warp);
  barrier_init(barriers + kFull, 1);
  barrier_init(barriers + kEmpty, S::kWarps * p.releasing_lanes);
  if (S::kReordersX) barrier_init(barriers + kReordered, kReorderingWarps);
  if (warp == 0) barrier_init(inbox_barrier(ring), S::kWarps);
  publish_barriers(), publish_to_mma();
}

template <class T, int kTokens, int kWarpgroups>
__global__ void __launch_bounds__(128 * (kWarpgroups + 1), 1)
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
  if (p.paired) cluster_arrive(), cluster_wait();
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
    // The other block's releases must find this one still here.
    if (p.paired) cluster_arrive(), cluster_wait();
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
  p.row_tiles = ceil_div<int64_t>(problem.n, tiling.rows() * tiling.multicast);
  p.chunks_each = chunks / tiling.split;
  p.extra_chunks = chunks % tiling.split;
  p.split = tiling.split;
  p.stages = stages;
  p.chunk_slots = tiling.chunk_slots(stages);
  p.chunk_ring = stages * tiling.x_stage_bytes();
  p.group_table = tiling.shared_bytes(stages, 0);
  p.grouped = problem.group_sizes;
  p.paired = tiling.multicast > 1;
  p.boxed_scales = problem.k % kChunkK == 0;
  p.releasing_lanes = p.boxed_scales ? tiling.multicast : 32;
  return p;
}

cudaError_t make_tensor_maps(const Parameters& p, const WgmmaTiling& tiling, TensorMaps* maps) {
  const MatmulProblem& problem = p.problem;
  const Boxes x = {problem.x, 1, problem.m * p.terms, problem.k * 2, tiling.tokens / tiling.multicast,
                   kLineBytes};
  const Boxes codes = {problem.codes, problem.groups, problem.n,
                       problem.k / 2, tiling.rows(),  kChunkCodeBytes};
  const Boxes scales = {problem.block_scales, problem.groups, problem.n,
                        problem.k / 16,       tiling.rows(),  kChunkScaleBytes};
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
  const int cluster_blocks = tiling.split * tiling.multicast;
  const Grid grid = {dim3(cluster_blocks, tiling.clusters), cluster_blocks,
                     dim3(128 * (tiling.warpgroups + 1)), tiling.shared_bytes(stages, groups)};
  return launch_clusters(kernel, grid, stream, p, maps);
}

}  // namespace nvfp4
