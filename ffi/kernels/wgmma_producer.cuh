// The wgmma kernel's last warpgroup: one warp fills the rings, and for narrow tiles three more reorder x.
#pragma once

#include "kernels/cluster_sm90.cuh"
#include "kernels/ptx_sm80.cuh"
#include "kernels/ptx_sm90.cuh"
#include "kernels/tma_sm90.cuh"
#include "kernels/unpack.cuh"
#include "kernels/wgmma_schedule.cuh"

namespace nvfp4::wgmma {

// A chunk's scales where TMA cannot fetch them: four bytes a lane.
template <class S>
__device__ __forceinline__ void copy_scales(const MatmulProblem& problem, Tile tile, uint32_t chunk,
                                            uint32_t to) {
  const uint32_t lane = threadIdx.x % 32, pitch = problem.k / 16,
                 byte = chunk * kChunkScaleBytes + lane % 4 * 4;
  const int rows = byte < pitch ? int(problem.n) - tile.first_row - int(lane / 4) : 0;
  const uint32_t first = tile.tokens.group * uint32_t(problem.n) + tile.first_row + lane / 4;
  const uint8_t* from = problem.block_scales + (uint64_t{first} * pitch + byte);
#pragma unroll 1
  for (int row = 0; row < S::kRows; row += 64, from += uint64_t{pitch} * 64) {
#pragma unroll
    for (int i = 0; i < 64; i += 8) {
      copy_async<4>(to + (row + i) * kChunkScaleBytes + lane * 4, from + uint64_t{pitch} * i, row + i < rows);
    }
  }
}

// A whole warp calls this, for a stage that is empty.
template <class S>
__device__ __forceinline__ void request_stage(const Parameters& p, const TensorMaps& maps, uint32_t ring,
                                              Cursor at, Tile tile, uint32_t chunk, int part) {
  const uint32_t full = stage_barriers(ring, at.stage) + kFull;
  const uint32_t codes = ring + p.chunk_ring + at.chunk_slot * S::kChunkBytes;
  if (part == 0 && !p.boxed_scales) {
    copy_scales<S>(p.problem, tile, chunk, codes + S::kCodeBytes);
    barrier_await_copies(full);
    __syncwarp();
  }
  if (!elected()) return;
  const int first_token = tile.tokens.first * p.terms, group = tile.tokens.group;
  barrier_expect(full, S::kStageBytes + (part ? 0 : p.boxed_scales ? S::kChunkBytes : S::kCodeBytes));
  if (part == 0) {
    load_box(codes, maps.codes, chunk * kChunkCodeBytes, tile.first_row, group, full);
    if (p.boxed_scales) {
      load_box(codes + S::kCodeBytes, maps.block_scales, chunk * kChunkScaleBytes, tile.first_row, group,
               full);
    }
  }
  load_box(ring + at.stage * S::kStageBytes, maps.x, 0, first_token,
           (chunk * S::kParts + part) * S::kStageLines, full);
}

// The warp that set up the first stage's barriers calls this, half a microsecond before the producer could.
template <class S>
__device__ __forceinline__ void request_first_stage(const Parameters& p, const TensorMaps& maps,
                                                    const Schedule<S>& schedule, uint32_t ring) {
  if (!schedule.has(blockIdx.y)) return;
  __syncwarp();
  request_stage<S>(p, maps, ring, Cursor{}, schedule[blockIdx.y], first_chunk(p), 0);
}

// Requests all the other stages. While the ring first fills, only a few are on their way at once: memory
// answers in no order, and the later ones would hold up those that are needed first.
template <class S>
__device__ __forceinline__ void produce(const Parameters& p, const TensorMaps& maps,
                                        const Schedule<S>& schedule, uint32_t ring) {
  constexpr uint32_t kWindow = S::kParts * S::kTurns + 1;
  Cursor at;
  bool filling = true;
  schedule.for_each_tile([&](Tile tile) {
#pragma unroll 1
    for (uint32_t chunk = first_chunk(p); chunk < first_chunk(p, 1); ++chunk, at.next_chunk(p)) {
#pragma unroll 1
      for (int part = 0; part < S::kParts; ++part, at.next_stage(p), filling &= !at.parity) {
        if (!filling) {
          barrier_wait(stage_barriers(ring, at.stage) + kEmpty, at.parity ^ 1);
        } else if (at.stage >= kWindow) {
          barrier_wait(stage_barriers(ring, at.stage - kWindow) + kFull, 0);
        }
        if (!filling || at.stage) request_stage<S>(p, maps, ring, at, tile, chunk, part);
      }
    }
  });
}

// Puts each stage of x, in place, in the order of Unpack::strided. A warp takes eight lines at a time, and a
// lane the 16 columns that it would hold as B fragments.
template <class S>
__device__ __forceinline__ void reorder(const Parameters& p, const Schedule<S>& schedule, uint32_t ring,
                                        int warp) {
  constexpr int kAtomBytes = 8 * kLineBytes, kAtoms = S::kStageBytes / kAtomBytes;
  constexpr int kLast = kReorderingWarps - 1, kReadAhead = 4;
  const uint32_t lane = threadIdx.x % 32;
  const uint32_t from = lane / 4 * kLineBytes + (lane % 4 * 2 ^ lane / 4) * 16;
  const uint32_t to = lane % 8 * kLineBytes + (lane / 8 ^ lane % 8) * 16;
  Cursor at;
  schedule.for_each_tile([&](Tile) {
#pragma unroll 1
    for (uint32_t left = chunk_count(p) * S::kParts; left; --left, at.next_stage(p)) {
      const uint32_t barriers = stage_barriers(ring, at.stage);
      const uint32_t first = ring + at.stage * S::kStageBytes + warp * kAtomBytes;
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
      barrier_wait(barriers + kFull, at.parity);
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
      publish_to_mma();
      __syncwarp();
      barrier_arrive(barriers + kReordered, lane == 0);
    }
  });
  if (p.split > 1) named_barrier_arrive(kRingsRead, S::kRingReaders);
}

}  // namespace nvfp4::wgmma
