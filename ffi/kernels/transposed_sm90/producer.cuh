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
//
// Each n has its few bytes in a cache line of its own, and beside the stages L1 has room for the lines of
// fewer than two. So the bytes bypass it, in aligned chunks of 16 that land where their decoded values will
// go.
template <class Traits>
class StageScales {
  static constexpr int kWords = Traits::kBlocks / 4, kStepsAtOnce = 8 / kWords;
  static constexpr int kPieces = Traits::kStageN / 16 / kStepsAtOnce;
  static constexpr int kSecondChunks = Traits::kStageN * 16;  // For the n whose bytes straddle two.
  using Pair = __nv_bfloat162;

 public:
  // Issues the loads, into a stage that is empty.
  __device__ __forceinline__ StageScales(const TransposedProblem& problem, Tile tile, uint32_t n_begin,
                                         uint32_t stage)
      : stage_(stage), pitch_(problem.k / 64), column_(tile.k_begin / 64) {
    const uint32_t lane = threadIdx.x % 32, first = tile.m.group * uint32_t(problem.n) + n_begin;
    const uint32_t rows = problem.n - n_begin;
    const uint64_t start = uint64_t{first + lane} * pitch_ + column_;  // In words.
    const uint8_t* from = problem.block_scales + start / 4 * 16;
    const bool straddles = start % 4 + min(kWords, pitch_ - column_) > 4;
#pragma unroll
    for (int i = 0; i < Traits::kStageN; i += 32) {
      const uint32_t to = stage + Traits::kScales + (lane + i) * 16;
      copy_async<16>(to, from + uint64_t{pitch_} * (4 * i), lane + i < rows);
      if (straddles)
        copy_async<16>(to + kSecondChunks, from + uint64_t{pitch_} * (4 * i) + 16, lane + i < rows);
    }
    commit_copies();
    const uint32_t four = min(lane * 4 % Traits::kStageN, rows - 4);
    row_scales_ = __ldg(reinterpret_cast<const int4*>(problem.row_scales + (first + four)));
    first_ = first + own_row(), rows_ = int(rows) - int(own_row());
  }

  // Waits for the bytes, and takes the lane's own out of the stage. What lies outside the weight is zero.
  __device__ __forceinline__ void receive() {
    wait_copies<0>();
    __syncwarp();
    auto read = [&](int odd, int pair) {
      const uint32_t row = own_row() + odd, at = (row * pitch_ + column_) % 4 + word();
      const uint32_t from = stage_ + Traits::kScales + at / 4 * kSecondChunks + at % 4 * 4 + row * 16;
      return column_ + word() < pitch_ ? shared_at<uint32_t>(from + row_of(pair) * 16) : 0;
    };
#pragma unroll
    for (int i = 0; i < 2 * kPieces; ++i) bytes_[i] = {read(0, i), read(1, i)};
    __syncwarp();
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

  __device__ __forceinline__ void store(const TransposedProblem& problem, Unit unit) const {
    const uint32_t to = stage_ + Traits::scales_at(step(), 4 * word(), t());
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
  static __device__ uint32_t own_row() { return step() * 16 + 2 * t(); }
  static constexpr int row_of(int pair) { return pair / 2 * kStepsAtOnce * 16 + pair % 2 * 8; }

  // Byte b of both words of a pair of n, each followed by its sign, which is zero.
  __device__ Pair decoded(int pair, int b) const {
    return Unpack<__nv_bfloat16>::scales(permute_bytes(bytes_[pair].x, bytes_[pair].y, 0xC480 + b * 0x1111));
  }

  const uint32_t stage_, pitch_, column_;  // The last two count words of block scales.
  uint2 bytes_[2 * kPieces];
  int4 row_scales_;  // Between them, the lanes have all of the stage's.
  uint32_t first_;   // The lane's first row of the whole stack.
  int rows_;         // How many rows its matrix has from there on.
};

template <class Traits>
__device__ __forceinline__ void produce(const Parameters& p, const Scheduler<Traits>& scheduler,
                                        Shared shared, uint32_t warp) {
  PipelineState state = {warp};
  bool is_first_tile = true;
  uint32_t next = warp;  // Among the tile's stages.
  scheduler.for_each_tile([&](Tile tile) {
#pragma unroll 1
    for (; next < scheduler.stage_count; next += kProducers, state.advance(p, kProducers)) {
      const uint32_t n = (scheduler.first_stage + next) * Traits::kStageN, full = shared.full(state.stage);
      const uint32_t stage = shared.stages() + state.stage * Traits::kStageBytes;
      const bool is_first = is_first_tile && next == warp;
      barrier_wait(shared.empty(state.stage), state.parity ^ 1);
      // At first all stages are empty. Were their loads mixed, the first would arrive only with the last.
      if (is_first && warp > 0) named_barrier_wait(kProducerTurns + warp, 64);
      StageScales<Traits> scales(p.problem, tile, n, stage);
      if (elect_one()) {
        barrier_expect(full, Traits::kScales);
        tma_load(stage + Traits::kCodes, p.codes, tile.k_begin / 2, n, tile.m.group, full);
#pragma unroll
        for (int line = 0; line < Traits::kStageN / 64; ++line)
          tma_load(stage + line * Traits::kTileM * 128, p.dy, 2 * n + line * 128, tile.m.begin, 0, full);
      }
      __syncwarp();
      if (is_first && warp + 1 < min(kProducers, scheduler.stage_count))
        named_barrier_arrive(kProducerTurns + warp + 1, 64);
      const Unit unit = scales.unit();
      scales.receive();
      scales.store(p.problem, unit);
      if (threadIdx.x % 32 == 0) shared_at<Unit>(shared.unit(state.stage)) = unit;
      barrier_arrive(full, true);
    }
    next -= scheduler.stage_count, is_first_tile = false;
  });
}

}  // namespace nvfp4::transposed
