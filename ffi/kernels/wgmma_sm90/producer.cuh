// The wgmma kernel's last warpgroup: one warp fills the pipeline, and for a small tile_m three more reorder
// x.
#pragma once

#include "kernels/common/unpack.cuh"
#include "kernels/ptx/cluster_sm90.cuh"
#include "kernels/ptx/sm80.cuh"
#include "kernels/ptx/tma_sm90.cuh"
#include "kernels/ptx/wgmma_sm90.cuh"
#include "kernels/wgmma_sm90/schedule.cuh"

namespace nvfp4::wgmma {

// Copies a chunk's scales with cp.async, four bytes a lane, where TMA cannot.
template <class Traits>
__device__ __forceinline__ void copy_scales(const MatmulProblem& problem, Tile tile, uint32_t chunk,
                                            uint32_t to) {
  const uint32_t lane = threadIdx.x % 32, pitch = problem.k / 16,
                 byte = chunk * kChunkScaleBytes + lane % 4 * 4;
  const int rows = byte < pitch ? int(problem.n) - tile.n_begin - int(lane / 4) : 0;
  const uint32_t first = tile.m.group * uint32_t(problem.n) + tile.n_begin + lane / 4;
  const uint8_t* from = problem.block_scales + (uint64_t{first} * pitch + byte);
#pragma unroll 1
  for (int row = 0; row < Traits::kTileN; row += 64, from += uint64_t{pitch} * 64) {
#pragma unroll
    for (int i = 0; i < 64; i += 8) {
      copy_async<4>(to + (row + i) * kChunkScaleBytes + lane * 4, from + uint64_t{pitch} * i, row + i < rows);
    }
  }
}

// Issues the loads of an empty stage. A whole warp calls this.
template <class Traits>
__device__ __forceinline__ void load_stage(const Parameters& p, const TensorMaps& maps, uint32_t buffers,
                                           PipelineState state, Tile tile, uint32_t chunk, int part) {
  const uint32_t full = stage_barriers(buffers, state.stage) + kFull;
  const uint32_t codes = buffers + p.weight_buffers + state.chunk_slot * Traits::kChunkBytes;
  if (part == 0 && !p.scales_by_tma) {
    copy_scales<Traits>(p.problem, tile, chunk, codes + Traits::kCodeBytes);
    barrier_await_copies(full);
    __syncwarp();
  }
  if (!elect_one()) return;
  const int first_m = tile.m.begin * p.terms, group = tile.m.group;
  barrier_expect(full, Traits::kStageBytes + (part              ? 0
                                              : p.scales_by_tma ? Traits::kChunkBytes
                                                                : Traits::kCodeBytes));
  if (part == 0) {
    tma_load(codes, maps.codes, chunk * kChunkCodeBytes, tile.n_begin, group, full);
    if (p.scales_by_tma) {
      tma_load(codes + Traits::kCodeBytes, maps.block_scales, chunk * kChunkScaleBytes, tile.n_begin, group,
               full);
    }
  }
  tma_load(buffers + state.stage * Traits::kStageBytes, maps.x, 0, first_m,
           (chunk * Traits::kChunkStages + part) * Traits::kStageLines, full);
}

// Issues the first stage's loads from the warp that initialized its barriers, half a microsecond before the
// producer could.
template <class Traits>
__device__ __forceinline__ void load_first_stage(const Parameters& p, const TensorMaps& maps,
                                                 const Scheduler<Traits>& scheduler, uint32_t buffers) {
  if (!scheduler.has(blockIdx.y)) return;
  __syncwarp();
  load_stage<Traits>(p, maps, buffers, PipelineState{}, scheduler[blockIdx.y], chunk_begin(p), 0);
}

// Issues the loads of all the other stages. While the pipeline first fills, only a few are in flight: they
// complete in any order, and the later ones would delay those that are needed first.
template <class Traits>
__device__ __forceinline__ void produce(const Parameters& p, const TensorMaps& maps,
                                        const Scheduler<Traits>& scheduler, uint32_t buffers) {
  constexpr uint32_t kWindow = Traits::kChunkStages * Traits::kKWarpgroups + 1;
  PipelineState state;
  bool filling = true;
  scheduler.for_each_tile([&](Tile tile) {
#pragma unroll 1
    for (uint32_t chunk = chunk_begin(p); chunk < chunk_end(p); ++chunk, state.next_chunk(p)) {
#pragma unroll 1
      for (int part = 0; part < Traits::kChunkStages; ++part, state.next_stage(p), filling &= !state.parity) {
        if (!filling) {
          barrier_wait(stage_barriers(buffers, state.stage) + kEmpty, state.parity ^ 1);
        } else if (state.stage >= kWindow) {
          barrier_wait(stage_barriers(buffers, state.stage - kWindow) + kFull, 0);
        }
        if (!filling || state.stage) load_stage<Traits>(p, maps, buffers, state, tile, chunk, part);
      }
    }
  });
}

// Puts each stage of x, in place, in the order of Unpack::strided. A warp takes eight lines at a time, and a
// lane the 16 k that it would hold as B fragments.
template <class Traits>
__device__ __forceinline__ void reorder(const Parameters& p, const Scheduler<Traits>& scheduler,
                                        uint32_t buffers, int warp) {
  constexpr int kAtomBytes = 8 * kLineBytes, kAtoms = Traits::kStageBytes / kAtomBytes;
  constexpr int kLast = kReorderingWarps - 1, kReadAhead = 4;
  const uint32_t lane = threadIdx.x % 32;
  const uint32_t from = lane / 4 * kLineBytes + (lane % 4 * 2 ^ lane / 4) * 16;
  const uint32_t to = lane % 8 * kLineBytes + (lane / 8 ^ lane % 8) * 16;
  PipelineState state;
  scheduler.for_each_tile([&](Tile) {
#pragma unroll 1
    for (uint32_t left = chunk_count(p) * Traits::kChunkStages; left; --left, state.next_stage(p)) {
      const uint32_t barriers = stage_barriers(buffers, state.stage);
      const uint32_t first = buffers + state.stage * Traits::kStageBytes + warp * kAtomBytes;
      uint4 ahead[kReadAhead][2];
      auto values = [&](int atom) -> auto& { return ahead[atom / kReorderingWarps % kReadAhead]; };
      auto exists = [&](int atom) {
        return atom + kLast < kAtoms || (atom < kAtoms && atom + warp < kAtoms);
      };
      auto read = [&](int atom) {
        if (!exists(atom)) return;
        values(atom)[0] = shared_at<uint4>(first + from + atom * kAtomBytes);
        values(atom)[1] = shared_at<uint4>(first + (from ^ 16) + atom * kAtomBytes);
      };
      barrier_wait(barriers + kFull, state.parity);
#pragma unroll
      for (int i = 0; i < kReadAhead; ++i) read(i * kReorderingWarps);
#pragma unroll
      for (int atom = 0; atom < kAtoms; atom += kReorderingWarps) {
        if (!exists(atom)) break;
        uint32_t pairs[2][4];
        interleave(values(atom)[0], pairs[0]), interleave(values(atom)[1], pairs[1]);
        read(atom + kReadAhead * kReorderingWarps);
        __syncwarp();
        store_fragments(first + to + atom * kAtomBytes, pairs[0]);
        store_fragments(first + (to ^ 64) + atom * kAtomBytes, pairs[1]);
      }
      fence_async_proxy();
      __syncwarp();
      barrier_arrive(barriers + kReordered, lane == 0);
    }
  });
  if (p.split_k > 1) named_barrier_arrive(kMainloopDone, Traits::kPipelineReaders);
}

}  // namespace nvfp4::wgmma
