// The wgmma kernel's producer: one warp that fills the pipeline.
#pragma once

#include "kernels/ptx/cluster_sm90.cuh"
#include "kernels/ptx/sm80.cuh"
#include "kernels/ptx/tma_sm90.cuh"
#include "kernels/wgmma_sm90/schedule.cuh"

namespace nvfp4::wgmma {

// Adjacent strips of a tile, which come as one box from each weight.
struct Box {
  uint32_t maps, column, strips;
  uint32_t row;  // In the chunk.

  static __device__ Box first(const Parameters& p, const Tile& tile) {
    return {tile.maps, tile.column(p, 0), tile.own ? tile.own : tile.shared, 0};
  }
  static __device__ Box second(const Parameters& p, const Tile& tile) {
    return {kSharedMaps, tile.shared_strip * p.strip_columns, tile.shared, tile.own * kStripRows};
  }
};

// Copies a chunk's scales with cp.async, four bytes a lane, where TMA cannot.
__device__ __forceinline__ void copy_scales(const Parameters& p, const Tile& tile, Box box, uint32_t chunk,
                                            uint32_t scales) {
  const uint32_t lane = from_here(threadIdx.x) % 32, pitch = from_here(p.problem.k / 16);
  const uint32_t byte = chunk * kChunkScaleBytes + lane % 4 * 4,
                 columns = from_here(box.strips) * p.strip_columns;
  uint32_t to = scales + box.row * kChunkScaleBytes + lane * 4;
#pragma unroll 1
  for (uint32_t up = 0; up <= bool(p.forms & kGated); ++up) {
    const Weight& weight = p.problem.fusion.weights[from_here(tile.weight) + up];
    const uint32_t n = box.column + lane / 4;
    const int rows = byte < pitch ? weight.n - int(n) : 0;
    const uint8_t* from =
        weight.block_scales + (uint64_t{tile.m.group * weight.group_rows + n} * pitch + byte);
#pragma unroll 2
    for (int row = 0; row < columns; row += 8, from += uint64_t{pitch} * 8, to += 8 * kChunkScaleBytes)
      copy_async<4>(to, from, row < rows);
  }
}

// Copies a stage of gathered rows with cp.async, as TMA would lay them out. Rows past the tile's last keep
// what the stage held, which reaches only their own accumulators.
template <class Traits>
__device__ __forceinline__ void gather_rows(const Parameters& p, const Tile& tile, uint32_t first_line,
                                            uint32_t to) {
  const Fusion& fusion = p.problem.fusion;
  const uint32_t lane = from_here(threadIdx.x) % 32, pitch = from_here(p.problem.k * 2), shift = p.terms - 1;
  const int lines = pitch / kLineBytes - first_line;
  const uint8_t* const x = static_cast<const uint8_t*>(p.problem.x) + first_line * kLineBytes + lane % 8 * 16;
#pragma unroll 2
  for (uint32_t m = lane / 8; m < tile.m.size << shift; m += 4) {
    const uint32_t row = min(max(__ldg(fusion.gather + tile.m.begin + (m >> shift)), 0), fusion.x_rows - 1);
    const uint8_t* const from = x + uint64_t{row << shift | m & shift} * pitch;
#pragma unroll
    for (int line = 0; line < Traits::kStageLines; ++line) {
      copy_async<16>(to + line * Traits::kBoxBytes + m * kLineBytes + (lane ^ m) % 8 * 16,
                     from + line * kLineBytes, line < lines);
    }
  }
}

// Issues the loads of a tile's stages. The smallest tiles use a stage in a third of a microsecond, about as
// long as one warp takes over `load`. So what the stages share is worked out once.
template <class Traits>
class TileLoader {
 public:
  __device__ TileLoader(const Parameters& p, const TensorMaps& maps, uint32_t buffers, const Tile& tile)
      : p_(p),
        maps_(maps),
        tile_(tile),
        buffers_(buffers),
        first_(Box::first(p, tile)),
        first_chunk_(tile.first_chunk(p)),
        second_steps_(Traits::kStrips > 1 && tile.own && tile.shared ? tile.shared_chunks(p) : 0) {}

  // Fills the empty stage that is `part` of the tile's chunk number `step`. A whole warp calls this.
  __device__ __forceinline__ void load(PipelineState state, uint32_t step, int part) const {
    const Parameters& p = p_;
    uint32_t chunk = first_chunk_ + step;
    if (Traits::kStrips > 1 && chunk >= p.chunks) chunk -= p.chunks;
    const bool has_second = step < second_steps_;
    const uint32_t strips = Traits::kStrips == 1 ? 1 : first_.strips + (has_second ? tile_.shared : 0);
    const uint32_t barriers = stage_barriers(buffers_, state.stage), full = barriers + kFull;
    const uint32_t x = buffers_ + state.stage * Traits::kStageBytes;
    const uint32_t line = (chunk * Traits::kChunkStages + part) * Traits::kStageLines;
    const uint32_t codes = buffers_ + p.weight_buffers + state.chunk_slot * Traits::kChunkBytes;
    const uint32_t scales = codes + Traits::kCodeBytes;
    const bool copies_scales = part == 0 && !p.scales_by_tma;

    // Large tiles have time for a loop, and no registers for what an unrolled one would work out in advance.
    constexpr bool kUnrolls = Traits::kChunkStages == 1 && (Traits::kStrips == 1 || Traits::kReordersX);
    auto load_box = [&](Box box) {
      if (!kUnrolls) box.maps = from_here(box.maps), box.row = from_here(box.row);
#pragma unroll(kUnrolls ? 2 : 1)
      for (uint32_t up = 0; up < 2; ++up, box.row += box.strips * (kStripRows / 2)) {
        const TensorMaps::Weight& from = maps_.weights[box.maps + up];
        tma_load(codes + box.row * kChunkCodeBytes, from.codes, chunk * kChunkCodeBytes, box.column,
                 tile_.m.group, full);
        if (!copies_scales) {
          tma_load(scales + box.row * kChunkScaleBytes, from.block_scales, chunk * kChunkScaleBytes,
                   box.column, tile_.m.group, full);
        }
        if (!(p.forms & kGated)) break;
      }
    };
    if (elect_one()) {
      if (part == 0) load_box(first_);
      if (!gathers<Traits>(p)) tma_load(x, maps_.x, 0, tile_.m.begin * p.terms, line, full);
      if (part == 0 && has_second) load_box(Box::second(p, tile_));
    }
    __syncwarp();
    if (__builtin_expect(copies_scales || gathers<Traits>(p), false)) {
#pragma unroll 1
      for (int i = 0; i < copies_scales * (1 + has_second); ++i)
        copy_scales(p, tile_, i ? Box::second(p, tile_) : first_, chunk, scales);
      if (gathers<Traits>(p)) gather_rows<Traits>(p, tile_, line, x);
      barrier_await_copies(full);
      __syncwarp();
    }

    if (elect_one()) {
      // The phase cannot end before this arrival, so the bytes may be announced after they were asked for.
      const uint32_t row_bytes = part ? 0 : copies_scales ? kChunkCodeBytes : kChunkRowBytes;
      barrier_expect(full, strips * kStripRows * row_bytes + (gathers<Traits>(p) ? 0 : Traits::kStageBytes));
      if (strips < Traits::kStrips)  // On behalf of the warpgroups that have no strip.
        barrier_arrive_many(barriers + kEmpty, (Traits::kStrips - strips) * 4 * releasing_lanes(p));
    }
    __syncwarp();
  }

 private:
  const Parameters& p_;
  const TensorMaps& maps_;
  const Tile tile_;
  const uint32_t buffers_;
  const Box first_;
  const uint32_t first_chunk_, second_steps_;
};

// Issues the loads of all stages but the first. While the pipeline first fills, only a few stages are in
// flight: they complete in any order, and the later ones would delay those that are needed first.
template <class Traits>
__device__ __forceinline__ void produce(const Parameters& p, const TensorMaps& maps,
                                        const Scheduler<Traits>& scheduler, uint32_t buffers) {
  constexpr uint32_t kWindow = std::max(Traits::kChunkStages + 1, Traits::kKWarpgroups);
  PipelineState state;
  uint32_t issued = 0;
  scheduler.for_each_tile([&](const Tile& tile) {
    const TileLoader<Traits> loader(p, maps, buffers, tile);
    const uint32_t steps = tile.chunks(p);
#pragma unroll 1
    for (uint32_t step = 0; step < steps; ++step, state.next_chunk(p)) {
#pragma unroll 1
      for (int part = 0; part < Traits::kChunkStages; ++part, state.next_stage(p), ++issued) {
        if (__builtin_expect(issued < p.stages, false)) {
          if (!issued) continue;
          if (issued >= kWindow) barrier_wait(stage_barriers(buffers, issued - kWindow) + kFull, 0);
        } else {
          barrier_wait(stage_barriers(buffers, state.stage) + kEmpty, state.parity ^ 1);
        }
        loader.load(state, step, part);
      }
    }
  });
}

}  // namespace nvfp4::wgmma
