// The transposed kernel's last warpgroup. Its four warps take the stages in turn: each issues a stage's TMA
// loads, and writes its scales.
//
// Row scales lie along the contraction. Where a stage's rows share one, it is the stage's Unit, and the
// weights are exact without it. Otherwise they go into the weights: a block scale times row scale / unit is
// then kept as two bfloat16 terms, so that a weight is rounded once, as `dequantize` rounds it.
#pragma once

#include <climits>

#include "kernels/common/unpack.cuh"
#include "kernels/ptx/cluster_sm90.cuh"
#include "kernels/ptx/tma_sm90.cuh"
#include "kernels/transposed_sm90/schedule.cuh"

namespace nvfp4::transposed {

// A lane's part of a stage's scales: for each of its pieces, four blocks of k for four n.
template <class Traits>
class StageScales {
  static constexpr int kWords = Traits::kBlocks / 4, kStepsAtOnce = 8 / kWords;
  static constexpr int kPieces = Traits::kStageN / 16 / kStepsAtOnce;
  using Pair = __nv_bfloat162;

 public:
  // Issues the loads. What lies outside the weight is zero.
  __device__ __forceinline__ StageScales(const TransposedProblem& problem, Tile tile, uint32_t n_begin,
                                         bool exists) {
    const uint32_t pitch = problem.k / 64, column = tile.k_begin / 64 + word(),
                   n = n_begin + step() * 16 + 2 * t();
    rows_ = exists && column < pitch ? int(problem.n) - int(n) : 0;
    first_ = tile.m.group * uint32_t(problem.n) + n;
    const auto* words =
        reinterpret_cast<const uint32_t*>(problem.block_scales) + (uint64_t{first_} * pitch + column);
#pragma unroll
    for (int i = 0; i < 2 * kPieces; ++i) {
      const uint32_t* from = words + uint64_t{pitch} * row_of(i);
      bytes_[i] = {};
      if (row_of(i) < rows_) bytes_[i] = {__ldg(from), __ldg(from + pitch)};
    }
    const uint32_t four = min(n_begin + threadIdx.x * 4 % Traits::kStageN, uint32_t(problem.n) - 4);
    row_scales_ = __ldg(reinterpret_cast<const int4*>(problem.row_scales + (first_ - n + four)));
  }

  // The whole warp calls this. Without their signs, floats order as their bits do.
  __device__ __forceinline__ Unit unit() const {
    int largest = 0, smallest = INT_MAX;
    for (int bits : {row_scales_.x, row_scales_.y, row_scales_.z, row_scales_.w})
      largest = max(largest, bits & INT_MAX), smallest = min(smallest, bits);
    largest = __reduce_max_sync(~0u, largest), smallest = __reduce_min_sync(~0u, smallest);
    // A tiny unit could overflow the accumulators, and a huge one its product with Unpack::kUnit.
    const int capped = min(largest, bit_cast<int>(0x1p119f));
    const bool is_shared = capped == largest && capped == smallest && capped >= bit_cast<int>(0x1p-40f);
    return {is_shared ? __int_as_float(capped) : -fmaxf(__int_as_float(capped), 1)};
  }

  __device__ __forceinline__ void store(const TransposedProblem& problem, uint32_t stage, Unit unit) const {
    const uint32_t to = stage + Traits::scales_at(step(), 4 * word(), t());
    auto put = [&](uint32_t base, int piece, int b, Pair first, Pair second) {
      shared_at<uint2>(base + piece * kStepsAtOnce * Traits::kBlocks * 32 + b * 64) = {
          bit_cast<uint32_t>(first), bit_cast<uint32_t>(second)};
    };
    if (unit.is_exact()) {
#pragma unroll
      for (int i = 0; i < 4 * kPieces; ++i)
        put(to, i / 4, i % 4, decoded(i / 4 * 2, i % 4), decoded(i / 4 * 2 + 1, i % 4));
      return;
    }

    float2 row_scales[2 * kPieces] = {};
#pragma unroll
    for (int i = 0; i < 2 * kPieces; ++i) {
      if (row_of(i) < rows_)
        row_scales[i] = __ldg(reinterpret_cast<const float2*>(problem.row_scales + first_ + row_of(i)));
    }
    const float inverse = __frcp_rn(unit.scale());
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      Pair products[4][2], remainders[4][2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float even = row_scales[2 * piece + half].x * inverse,
                    odd = row_scales[2 * piece + half].y * inverse;
        const Pair high = __floats2bfloat162_rn(even, odd);
        const Pair low = __floats2bfloat162_rn(even - __low2float(high), odd - __high2float(high));
#pragma unroll
        for (int b = 0; b < 4; ++b) {
          const Pair scales = decoded(2 * piece + half, b),
                     product = products[b][half] = __hmul2_rn(scales, high);
          remainders[b][half] = __hfma2(scales, low, __hfma2(scales, high, __hneg2(product)));
        }
      }
#pragma unroll
      for (int b = 0; b < 4; ++b) {
        put(to, piece, b, products[b][0], products[b][1]);
        put(to + Traits::kRemainders, piece, b, remainders[b][0], remainders[b][1]);
      }
    }
  }

 private:
  static __device__ uint32_t t() { return threadIdx.x % 4; }
  static __device__ uint32_t word() { return threadIdx.x / 4 % kWords; }
  static __device__ uint32_t step() { return threadIdx.x % 32 / (4 * kWords); }
  static constexpr int row_of(int pair) { return pair / 2 * kStepsAtOnce * 16 + pair % 2 * 8; }

  // Byte b of both words of a pair of n, each followed by its sign, which is zero.
  __device__ Pair decoded(int pair, int b) const {
    return Unpack<__nv_bfloat16>::scales(permute_bytes(bytes_[pair].x, bytes_[pair].y, 0xC480 + b * 0x1111));
  }

  uint2 bytes_[2 * kPieces];
  int4 row_scales_;  // Between them, the lanes have all of the stage's.
  uint32_t first_;   // The lane's first row of the whole stack.
  int rows_;         // How many rows its matrix has from there on.
};

template <class Traits>
__device__ __forceinline__ void produce(const Parameters& p, const Scheduler<Traits>& scheduler,
                                        Shared shared, uint32_t warp) {
  PipelineState state = {warp};
  uint32_t next = warp;  // Among the tile's stages.
  scheduler.for_each_tile([&](Tile tile) {
    auto buffers = [&] { return shared.stages() + state.stage * Traits::kStageBytes; };
    auto n_of = [&](uint32_t stage) { return (scheduler.first_stage + stage) * Traits::kStageN; };
    auto load_scales = [&](uint32_t stage) {
      return StageScales<Traits>(p.problem, tile, n_of(stage), stage < scheduler.stage_count);
    };
    auto load_tiles = [&] {
      if (next >= scheduler.stage_count) return;
      const uint32_t n = n_of(next), full = shared.full(state.stage);
      barrier_wait(shared.empty(state.stage), state.parity ^ 1);
      if (!elect_one()) return;
      barrier_expect(full, Traits::kScales);
      tma_load(buffers() + Traits::kCodes, p.codes, tile.k_begin / 2, n, tile.m.group, full);
#pragma unroll
      for (int line = 0; line < Traits::kStageN / 64; ++line)
        tma_load(buffers() + line * Traits::kTileM * 128, p.dy, 2 * n + line * 128, tile.m.begin, 0, full);
    };

    StageScales<Traits> scales = load_scales(next);
    load_tiles();
#pragma unroll 1
    while (next < scheduler.stage_count) {
      const StageScales<Traits> ahead = load_scales(next + kProducers);
      const Unit unit = scales.unit();
      scales.store(p.problem, buffers(), unit);
      if (threadIdx.x % 32 == 0) shared_at<Unit>(shared.unit(state.stage)) = unit;
      barrier_arrive(shared.full(state.stage), true);
      next += kProducers, state.advance(p, kProducers);
      load_tiles();
      scales = ahead;
    }
    next -= scheduler.stage_count;
  });
}

}  // namespace nvfp4::transposed
