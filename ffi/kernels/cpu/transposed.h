// The transposed product on one thread, for any instruction set: y [m, k] = (x [m, n] * row scales) * w.
//
// The lanes lie along K here too, which is now the result's axis, so each row of the weight is multiplied by
// a broadcast element of x. kChunkN rows by kChunkSteps steps, a cache line of each row, are decoded into L1
// at a time. Every sum runs over n in order.
#pragma once

#include <algorithm>

#include "kernels/cpu/elements.h"
#include "kernels/cpu/panel.h"

namespace nvfp4::cpu {

template <class Isa>
class Transposed {
  using Panel = cpu::Panel<Isa>;
  using Vector = typename Isa::Vector;
  using Step = typename Panel::Step;
  static constexpr int kStepVectors = Panel::kStepVectors;
  static constexpr int kPanelSteps = kPanelN * kMostLanes / kStepK;  // What the scratch has room for.
  using Sums = Step[kPanelSteps];

  static constexpr int kChunkN = kStepK, kChunkSteps = 4;
  static constexpr int kTileM = Isa::kRegisters * 3 / 4 / kStepVectors;

  // Adds `n` rows' worth to one step of the sums of kM rows. x is [kM, kChunkN].
  template <int kM>
  NVFP4_PART static void multiply_tile(const Step (*w)[kChunkSteps], int step, const float* x, int n,
                                       Sums* sums, int column) {
    Step accumulators[kM];
    NVFP4_UNROLLED for (int m = 0; m < kM; ++m) {
      NVFP4_UNROLLED for (int i = 0; i < kStepVectors; ++i) accumulators[m][i] = sums[m][column][i];
    }
    for (int row = 0; row < n; ++row) {
      NVFP4_UNROLLED for (int m = 0; m < kM; ++m) {
        const Vector factor = Isa::broadcast(x[m * kChunkN + row]);
        NVFP4_UNROLLED for (int i = 0; i < kStepVectors; ++i) accumulators[m][i] =
            Isa::fma(w[row][step][i], factor, accumulators[m][i]);
      }
    }
    NVFP4_UNROLLED for (int m = 0; m < kM; ++m) {
      NVFP4_UNROLLED for (int i = 0; i < kStepVectors; ++i) sums[m][column][i] = accumulators[m][i];
    }
  }

  // x is [chunks, rows, kChunkN].
  NVFP4_KERNEL static void multiply_panel(const Panel& w, int64_t first, int steps, const float* x, int rows,
                                          Sums* sums) {
    Step decoded[kChunkN][kChunkSteps];
    for (int m = 0; m < rows; ++m) memset(sums[m], 0, steps * sizeof(Step));
    for (int64_t top = 0; top < w.n; top += kChunkN, x += rows * kChunkN) {
      const int n = std::min<int64_t>(kChunkN, w.n - top);
      for (int column = 0; column < steps; column += kChunkSteps) {
        const int count = std::min(kChunkSteps, steps - column);
        for (int row = 0; row < n; ++row) {
          w.decode(top + row, first + column, count, decoded[row], top + row + kChunkN, first + column);
        }
        for (int step = 0; step < count; ++step) {
          int m = 0;
          for (; m + kTileM <= rows; m += kTileM)
            multiply_tile<kTileM>(decoded, step, x + m * kChunkN, n, sums + m, column + step);
          for (; m < rows; ++m) multiply_tile<1>(decoded, step, x + m * kChunkN, n, sums + m, column + step);
        }
      }
    }
  }

 public:
  NVFP4_KERNEL static void pack(const MatmulProblem& p, const RowBlock& block, const Scratch& scratch) {
    float* packed = scratch.x;
    for (int64_t top = 0; top < p.n; top += kChunkN) {
      const int n = std::min<int64_t>(kChunkN, p.n - top);
      float scales[kChunkN];
      load_floats(p.epilogue.row_scales, DType::kF32, block.group * p.n + top, n, scales);
      for (int64_t m = block.rows.begin; m < block.rows.end; ++m, packed += kChunkN) {
        load_floats(p.x, p.x_type, m * p.n + top, n, packed);
        for (int i = 0; i < n; ++i) packed[i] *= scales[i];
      }
    }
  }

  // The columns start at a whole step.
  NVFP4_KERNEL static void multiply(const MatmulProblem& p, const RowBlock& block, Range columns,
                                    const Scratch& scratch) {
    const Panel w(p.codes, p.block_scales, p.k, block.group * p.n, p.n);
    Sums* const sums = reinterpret_cast<Sums*>(scratch.sums);
    for (int64_t k = columns.begin; k < columns.end; k += kPanelSteps * kStepK) {
      const int width = std::min<int64_t>(kPanelSteps * kStepK, columns.end - k),
                steps = ceil_div(width, kStepK);
      multiply_panel(w, k / kStepK, steps, scratch.x, block.rows.size(), sums);
      for (int m = 0; m < block.rows.size(); ++m) {
        float results[kPanelSteps * kStepK];
        for (int step = 0; step < steps; ++step) {
          NVFP4_UNROLLED for (int i = 0; i < kStepK; ++i) results[step * kStepK + Isa::k_at(i)] =
              load<float>(sums[m][step], i);
        }
        store_floats(p.epilogue.y, p.epilogue.y_type, (block.rows.begin + m) * p.k + k, width, results);
      }
    }
  }
};

}  // namespace nvfp4::cpu
