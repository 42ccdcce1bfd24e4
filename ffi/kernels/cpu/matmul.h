// The product on one thread, for any instruction set.
//
// A vector's lanes lie along K, so the weight is read as it is stored, and each result has one vector of
// float32 accumulators. The order of its sum depends only on K: a row gets the same bits in both main loops,
// whatever M, the tiles and the threads are.
//
//   rows of x        main loop
//   up to kFewRows   decodes weights in registers, and multiplies them at once
//   more             decodes kTileN x kChunkK weights into L1, and streams a chunk of x past them from L2
#pragma once

#include <algorithm>

#include "kernels/cpu/elements.h"
#include "kernels/cpu/forms.h"
#include "kernels/cpu/panel.h"

namespace nvfp4::cpu {

template <class Isa>
class Matmul {
  using Panel = cpu::Panel<Isa>;
  using Vector = typename Isa::Vector;
  using Step = typename Panel::Step;
  static constexpr int kStepVectors = Panel::kStepVectors;
  using Sums = Vector[kPanelN];

  static constexpr int kFewRows = 4;
  static constexpr int kTileN = 6, kTileM = Isa::kRegisters * 3 / 4 / kTileN;
  static constexpr int kChunkK = 768, kChunkSteps = kChunkK / kStepK;
  // Rows are short streams, for which the hardware's prefetcher comes too late.
  static constexpr int kPrefetchBytes = 2048;

  template <int kM>
  NVFP4_PART static void add_step(const Step& weights, const Step* x, int64_t x_stride, Vector (&sums)[kM]) {
    NVFP4_UNROLLED for (int i = 0; i < kStepVectors; ++i) {
      NVFP4_UNROLLED for (int m = 0; m < kM; ++m) sums[m] = Isa::fma(weights[i], x[m * x_stride][i], sums[m]);
    }
  }

  // x is [kM, steps].
  template <int kM>
  NVFP4_KERNEL static void multiply_few(const Panel& w, const Step* x, Sums* sums) {
    constexpr int kN = kM == 1 ? 4 : 2;  // Enough independent sums to hide the latency of fma.
    const int64_t steps = w.steps(), whole_steps = w.whole_steps();
    const int64_t rows_ahead = kN * ceil_div(int64_t{kPrefetchBytes}, kN * w.code_bytes);
    for (int top = 0; top < w.n; top += kN) {
      const uint8_t *codes[kN], *scales[kN];
      NVFP4_UNROLLED for (int n = 0; n < kN; ++n) codes[n] = w.codes_of(top + n),
                                                  scales[n] = w.scales_of(top + n);
      const uint8_t* next_codes = codes[0] + rows_ahead * w.code_bytes;
      const uint8_t* next_scales = scales[0] + rows_ahead * w.scale_bytes;
      Vector accumulators[kN][kM] = {};
      for (int64_t step = 0; step < whole_steps; ++step) {
        __builtin_prefetch(next_codes + kN * 16 * step);
        __builtin_prefetch(next_scales + kN * 2 * step);
        NVFP4_UNROLLED for (int n = 0; n < kN; ++n) {
          Step weights;
          Isa::decode(codes[n] + 16 * step, scales[n] + 2 * step, weights);
          add_step(weights, x + step, steps, accumulators[n]);
        }
      }
      NVFP4_UNROLLED for (int n = 0; n < kN; ++n) {
        NVFP4_UNROLLED for (int m = 0; m < kM; ++m) sums[m][top + n] = accumulators[n][m];
      }
    }
    for (int n = 0; n < w.n && whole_steps < steps; ++n) {
      Step weights;
      w.decode_partial(n, weights);
      for (int i = 0; i < kStepVectors; ++i) {
        for (int m = 0; m < kM; ++m)
          sums[m][n] = Isa::fma(weights[i], x[m * steps + whole_steps][i], sums[m][n]);
      }
    }
  }

  // Continues sums[m][top + n], or `starts` them, with a chunk that has this many steps. x is [kM, steps].
  template <int kM>
  NVFP4_PART static void multiply_tile(const Step (*w)[kChunkSteps], const Step* x, int steps, bool starts,
                                       Sums* sums, int top) {
    Vector accumulators[kM][kTileN];
    NVFP4_UNROLLED for (int m = 0; m < kM; ++m) {
      NVFP4_UNROLLED for (int n = 0; n < kTileN; ++n) accumulators[m][n] =
          starts ? Vector{} : sums[m][top + n];
    }
    _Pragma("GCC unroll 2") for (int i = 0; i < steps * kStepVectors; ++i) {
      Vector xs[kM];
      NVFP4_UNROLLED for (int m = 0; m < kM; ++m) xs[m] = reinterpret_cast<const Vector*>(x + m * steps)[i];
      NVFP4_UNROLLED for (int n = 0; n < kTileN; ++n) {
        Vector weights = reinterpret_cast<const Vector*>(w[n])[i];
        NVFP4_UNROLLED for (int m = 0; m < kM; ++m) accumulators[m][n] =
            Isa::fma(weights, xs[m], accumulators[m][n]);
      }
    }
    NVFP4_UNROLLED for (int m = 0; m < kM; ++m) {
      NVFP4_UNROLLED for (int n = 0; n < kTileN; ++n) sums[m][top + n] = accumulators[m][n];
    }
  }

  // Chunks are as equal as can be. Few rows have one.
  static int64_t chunk_steps(int64_t steps, int rows) {
    return rows <= kFewRows ? steps : ceil_div(steps, ceil_div(steps, kChunkSteps));
  }

  // x is [chunks, rows, the chunk's steps].
  NVFP4_KERNEL static void multiply_many(const Panel& w, const Step* x, int rows, Sums* sums) {
    Step decoded[kTileN][kChunkSteps];
    const int64_t chunk = chunk_steps(w.steps(), rows);
    for (int64_t first = 0; first < w.steps(); first += chunk, x += rows * chunk) {
      const int steps = std::min(chunk, w.steps() - first);
      for (int top = 0; top < w.n; top += kTileN) {
        for (int n = 0; n < kTileN; ++n) {
          const bool is_last = top + kTileN >= w.n;  // Then the next tile is the first, of the next chunk.
          w.decode(top + n, first, steps, decoded[n], is_last ? n : top + kTileN + n,
                   is_last ? first + chunk : first);
        }
        int m = 0;
        for (; m + kTileM <= rows; m += kTileM)
          multiply_tile<kTileM>(decoded, x + m * steps, steps, !first, sums + m, top);
        for (; m < rows; ++m) multiply_tile<1>(decoded, x + m * steps, steps, !first, sums + m, top);
      }
    }
  }

  // Computes `n` columns of one weight's product, with its epilogue.
  NVFP4_KERNEL static void multiply_panel(const MatmulProblem& p, const Weight& weight, const RowBlock& block,
                                          int64_t column, int n, const Scratch& scratch,
                                          float (*results)[kPanelN]) {
    static constexpr decltype(&multiply_few<1>) kFew[kFewRows] = {multiply_few<1>, multiply_few<2>,
                                                                  multiply_few<3>, multiply_few<4>};
    const int rows = block.rows.size();
    const Step* const x = reinterpret_cast<const Step*>(scratch.x);
    Sums* const sums = reinterpret_cast<Sums*>(scratch.sums);
    const int64_t first = block.group * weight.group_rows + column;
    const Panel w(weight.codes, weight.block_scales, p.k, first, n);
    rows <= kFewRows ? kFew[rows - 1](w, x, sums) : multiply_many(w, x, rows, sums);

    const Epilogue& epilogue = weight.epilogue;
    float scales[kPanelN], biases[kPanelN] = {};
    load_floats(epilogue.row_scales, DType::kF32, first, n, scales);
    if (epilogue.bias.data) load_floats(epilogue.bias.data, epilogue.bias.type, first, n, biases);
    for (int m = 0; m < rows; ++m) {
      for (int i = 0; i < n; ++i) results[m][i] = Isa::sum(sums[m][i]) * scales[i] + biases[i];
    }
  }

 public:
  // Puts each step of x in the order of the decoded weights, with zeros after K.
  NVFP4_KERNEL static void pack(const MatmulProblem& p, const RowBlock& block, const Scratch& scratch) {
    const Range rows = block.rows;
    const int64_t chunk_k = kStepK * chunk_steps(ceil_div(p.k, kStepK), rows.size());
    InputRow inputs[kBlockM];
    for (int m = 0; m < rows.size(); ++m) inputs[m] = InputRow(p, rows.begin + m);
    float* packed = scratch.x;
    for (int64_t first = 0; first < p.k; first += chunk_k) {
      for (int m = 0; m < rows.size(); ++m) {
        for (int64_t k = first; k < std::min(first + chunk_k, p.k); k += kStepK, packed += kStepK) {
          float values[kStepK];
          inputs[m].read(p, k, values);
          NVFP4_UNROLLED for (int i = 0; i < kStepK; ++i) packed[i] = values[Isa::k_at(i)];
        }
      }
    }
  }

  NVFP4_KERNEL static void multiply(const MatmulProblem& p, const RowBlock& block, Range columns,
                                    const Scratch& scratch) {
    const Fusion& f = p.fusion;
    float results[kBlockM][kPanelN], ups[kBlockM][kPanelN];
    for (const Weight* weight = f.weights; weight < f.weights + f.results(); ++weight) {
      const int64_t end = std::min<int64_t>(columns.end, weight->n);
      for (int64_t column = std::max<int64_t>(columns.begin, 0); column < end; column += kPanelN) {
        const int n = std::min<int64_t>(kPanelN, end - column);
        multiply_panel(p, *weight, block, column, n, scratch, results);
        if (f.forms & kGated) multiply_panel(p, f.weights[1], block, column, n, scratch, ups);
        for (int m = 0; m < block.rows.size(); ++m) {
          for (int i = 0; i < n && f.forms & kGated; ++i)
            results[m][i] = activate(f.activation, results[m][i]) * ups[m][i];
          store_results(f, *weight, (block.rows.begin + m) * weight->n + column, n, results[m]);
        }
      }
      columns = {columns.begin - weight->n, columns.end - weight->n};
    }
  }
};

}  // namespace nvfp4::cpu
