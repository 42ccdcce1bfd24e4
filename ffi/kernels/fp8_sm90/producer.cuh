// The FP8 kernel's last warpgroup: one warp keeps the pipeline full, across tiles too, and the others load
// what each tile's epilogue needs.
#pragma once

#include "kernels/fp8_sm90/operands.cuh"
#include "kernels/ptx/cluster_sm90.cuh"
#include "kernels/ptx/tma_sm90.cuh"

namespace nvfp4::fp8 {

// Copies one half's part of a chunk of codes or of scales, where TMA cannot, and lays it out as TMA would.
// Only weights at an odd address go byte by byte.
template <class Traits, int kLineBytes>
__device__ __forceinline__ void copy_lines(const uint8_t* array, uint32_t pitch, uint32_t first_row, int rows,
                                           uint32_t chunk, uint32_t to) {
#pragma unroll 1
  for (uint32_t offset = threadIdx.x % 32 * 4; offset < Traits::kHalfN * kLineBytes; offset += 128) {
    const uint32_t row = offset / kLineBytes, byte = chunk * kLineBytes + offset % kLineBytes;
    const uint32_t word = to + (kLineBytes == 128 ? offset ^ row % 8 * 16 : offset);
    const uint8_t* from = array + (uint64_t{first_row + row} * pitch + byte);
    const bool inside = int(row) < rows && byte < pitch;
    if (is_aligned(array, 4)) {
      copy_async<4>(word, from, inside);
    } else {
      shared_at<uint32_t>(word) = inside ? load_global<uint32_t, false>(from) : 0;
    }
  }
}

// Issues the loads of a chunk of weights, and arrives on `full`, where a stage of x is expected too.
template <class Traits>
__device__ __forceinline__ void load_weights(const Parameters& p, const TensorMaps& maps, Tile<Traits> tile,
                                             uint32_t chunk, uint32_t slot, uint32_t full) {
  constexpr int kHalfCodes = Traits::kHalfN * kChunkCodeBytes,
                kHalfScales = Traits::kHalfN * kChunkScaleBytes;
  const uint32_t scales = slot + Traits::kCodeBytes;
  auto first_row = [&](Half half) {
    return tile.m.group * p.problem.fusion.weights[half.weight].group_rows + half.n_begin;
  };
  if (!p.scales_by_tma) {
#pragma unroll 1
    for (int h = 0; h < 2; ++h) {
      const Half half = tile.half(p, h);
      const Weight& w = p.problem.fusion.weights[half.weight];
      const uint32_t k = p.problem.k, row = first_row(half), rows = w.n - half.n_begin;
      copy_lines<Traits, kChunkScaleBytes>(w.block_scales, k / 16, row, rows, chunk,
                                           scales + h * kHalfScales);
      if (!p.codes_by_tma)
        copy_lines<Traits, kChunkCodeBytes>(w.codes, k / 2, row, rows, chunk, slot + h * kHalfCodes);
    }
    barrier_await_copies(full);
    __syncwarp();
  }
  if (!elect_one()) return;
  barrier_expect(full,
                 Traits::kStageBytes + 2 * (p.codes_by_tma * kHalfCodes + p.scales_by_tma * kHalfScales));
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const Half half = tile.half(p, h);
    const int row = first_row(half);
    if (p.codes_by_tma)
      tma_load(slot + h * kHalfCodes, maps.codes[half.weight], chunk * kChunkCodeBytes, row, 0, full);
    if (p.scales_by_tma)
      tma_load(scales + h * kHalfScales, maps.block_scales[half.weight], chunk * kChunkScaleBytes, row, 0,
               full);
  }
}

template <class Traits>
__device__ __forceinline__ void produce(const Parameters& p, const TensorMaps& maps,
                                        const Scheduler<Traits>& scheduler, uint32_t shared) {
  Pipeline<Traits> pipeline(p, shared);
  const uint32_t first = first_chunk(p, cluster_rank()), end = first_chunk(p, cluster_rank() + 1);
  scheduler.for_each_index([&](uint32_t index) {
    const Tile<Traits> tile = scheduler[index];
#pragma unroll 1
    for (uint32_t chunk = first; chunk < end; ++chunk, pipeline.advance()) {
      auto load_x = [&](int half) {
        tma_load(shared + kStages + (pipeline.stage() + half) * Traits::kStageBytes, maps.x,
                 chunk * kChunkK + half * Fp8Tiling::kStageK, tile.m.begin, 0, pipeline.full(half));
      };
      barrier_wait(pipeline.empty(0), pipeline.parity() ^ 1);
      load_weights(p, maps, tile, chunk, pipeline.weights(), pipeline.full(0));
      if (chunk == first)
        wait_for_previous_kernel();  // The quantizer, whose x the first weights did not need.
      if (elect_one()) load_x(0);
      barrier_wait(pipeline.empty(1), pipeline.parity() ^ 1);
      if (elect_one()) barrier_expect(pipeline.full(1), Traits::kStageBytes), load_x(1);
    }
  });
  wait_for_previous_kernel();  // Even with no tile: what follows this kernel may reuse the quantizer's
                               // memory.
}

// Brings the tile's part of the residual into L2.
template <class Traits>
__device__ __forceinline__ void prefetch_residual(const Parameters& p, Tile<Traits> tile) {
  const OptionalOperand residual = p.problem.fusion.residual;
  const int lane = threadIdx.x % 32, width = Traits::kTileN >> p.gated;
  const int64_t n = min(tile.first.n_begin + lane % 4 * (width - 1) / 3, int(p.problem.n) - 1);
#pragma unroll 1
  for (int m = lane / 4; residual.data && m < tile.m.size; m += 8) {
    const int64_t byte = ((tile.m.begin + m) * p.problem.n + n) * size_of(residual.type);
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(residual.data) + byte));
  }
}

// Fills a tile's TileScales during its main loop, when the consumers have no registers to wait for loads in.
template <class Traits>
__device__ __forceinline__ void load_scales(const Parameters& p, const Scheduler<Traits>& scheduler,
                                            uint32_t shared) {
  const int thread = threadIdx.x % 128 - 32;
  bool odd = false;
  scheduler.for_each_index([&](uint32_t index) {
    const Tile<Traits> tile = scheduler[index];
    TileScales<Traits>& scales = TileScales<Traits>::of(p, shared, odd);
    if (thread == 0) scales.tile = tile;
#pragma unroll 1
    for (int i = thread; i < Traits::kTileN; i += kScalesThreads) {
      const Half half = tile.half(p, i / Traits::kHalfN);
      const Weight& w = p.problem.fusion.weights[half.weight];
      const int n = half.n_begin + i % Traits::kHalfN;
      const ColumnOperands column =
          ColumnLoad<false>(w.epilogue, tile.m.group * w.group_rows + n, n < w.n).get(w.epilogue);
      scales.columns[i] = {column.scale * kWeightUnit, column.bias};
    }
    wait_for_previous_kernel();
#pragma unroll 1
    for (int m = thread; m < Traits::kTileM; m += kScalesThreads)
      copy_async<4>(shared_address(scales.rows + m), p.x_scales + tile.m.begin + m, m < tile.m.size);
    commit_copies();
    if (cluster_rank() == 0 && thread < 32) prefetch_residual(p, tile);
    wait_copies<0>();
    __syncwarp();
    named_barrier_wait(kScalesLoaded, 32 * Traits::kConsumerWarps + kScalesThreads);
    odd = !odd;
  });
}

}  // namespace nvfp4::fp8
