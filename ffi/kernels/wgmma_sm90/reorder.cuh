// The wgmma kernel's three warps that, for a small tile_m, reorder each stage of x in place.
//
// The MMA wants two adjacent k of every eight from each lane, but a lane unpacks a whole scale block fastest.
// So each line of 64 k is transposed, as an 8 x 8 matrix: vector i then has k = i and 8 + i of each block.
#pragma once

#include "kernels/ptx/cluster_sm90.cuh"
#include "kernels/ptx/sm80.cuh"
#include "kernels/ptx/wgmma_sm90.cuh"
#include "kernels/wgmma_sm90/schedule.cuh"

namespace nvfp4::wgmma {

template <class Traits>
__device__ __forceinline__ void reorder(const Parameters& p, const Scheduler<Traits>& scheduler,
                                        uint32_t buffers, uint32_t warp) {
  // A warp takes an atom at a time: the eight lines over which the swizzle repeats.
  constexpr int kAtomBytes = 8 * kLineBytes, kAtoms = Traits::kStageBytes / kAtomBytes;
  constexpr int kLast = kReorderingWarps - 1, kReadAhead = 3;
  const uint32_t lane = threadIdx.x % 32, low = lane / 8 * kLineBytes + (lane / 8 ^ lane % 8) * 16;
  const uint32_t halves[2] = {low, (low ^ 64) + kAtomBytes / 2};
  PipelineState state;
  scheduler.for_each_tile([&](const Tile& tile) {
#pragma unroll 1
    for (uint32_t left = tile.chunks(p) * Traits::kChunkStages; left; --left, state.next_stage(p)) {
      const uint32_t barriers = stage_barriers(buffers, state.stage);
      const uint32_t first = buffers + state.stage * Traits::kStageBytes + warp * kAtomBytes;
      uint32_t ahead[kReadAhead][2][4];
      auto exists = [&](int atom) {
        return atom + kLast < kAtoms || (atom < kAtoms && atom + warp < kAtoms);
      };
      auto for_halves = [&](int atom, auto move) {
        if (!exists(atom)) return;
#pragma unroll
        for (int i = 0; i < 2; ++i)
          move(first + halves[i] + atom * kAtomBytes, ahead[atom / kReorderingWarps % kReadAhead][i]);
      };
      barrier_wait(barriers + kFull, state.parity);
#pragma unroll
      for (int i = 0; i < kReadAhead; ++i) for_halves(i * kReorderingWarps, load_transposed_matrices);
#pragma unroll
      for (int atom = 0; atom < kAtoms; atom += kReorderingWarps) {
        __syncwarp();
        for_halves(atom, store_fragments);
        for_halves(atom + kReadAhead * kReorderingWarps, load_transposed_matrices);
      }
      fence_async_proxy();
      __syncwarp();
      barrier_arrive(barriers + kReordered, lane < reordering_lanes<Traits>(p));
    }
  });
  if (in_cluster<Traits>(p) && !has_receive_buffer<Traits>(p))
    named_barrier_arrive(kMainloopDone, Traits::kPipelineReaders);
}

}  // namespace nvfp4::wgmma
