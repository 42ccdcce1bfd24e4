// Runs the epilogue on the FP8 kernel's sums, and stores y.
//
// A lane sums one n of each half for many m. It applies the scales and the bias there. Then its warpgroup
// transposes the results through shared memory, a slab of 32 m at a time, so that a thread has a run of eight
// consecutive n of each half, for one m. The usual results cross already rounded to 16 bits, and the others
// in float32.
#pragma once

#include "kernels/common/elements.cuh"
#include "kernels/fp8_sm90/operands.cuh"
#include "kernels/ptx/cluster_sm90.cuh"
#include "kernels/ptx/wgmma_sm90.cuh"

namespace nvfp4::fp8 {

template <class Traits>
class TileStore {
  static constexpr int kSlabM = 32, kSlabs = ceil_div(Traits::kTileM, kSlabM);
  using Sums = float[Traits::kAccumulators];

 public:
  __device__ TileStore(const Parameters& p, const TileScales<Traits>& scales, RowRange rows, uint32_t shared,
                       int warpgroup)
      : p_(p),
        row_scales_(shared_address(scales.rows + rows.begin)),
        warpgroup_(warpgroup),
        buffer_(shared + p.slabs + warpgroup * Fp8Tiling::kSlabBytes) {
    const Tile<Traits> tile = scales.tile;
    const Weight& w = p.problem.fusion.weights[tile.first.weight];
    const int n = tile.first.n_begin + warpgroup * 32 + t() * 8;
    epilogue_ = w.epilogue, pitch_ = w.n, rows_ = rows.size;
    counts_[0] = w.n - n, counts_[1] = p.gated ? 0 : w.n - n - Traits::kHalfN;
    offset_ = int64_t{tile.m.begin + rows.begin + run_m()} * w.n + n;
#pragma unroll
    for (int h = 0; h < 2; ++h)
      columns_[h] = scales.columns[h * Traits::kHalfN + warpgroup * 32 + summed_n()];
  }

  __device__ __forceinline__ void store(const Sums& sums) {
    !p_.stores_rounded ? store_wide(sums) : p_.gated ? store_rounded<true>(sums) : store_rounded<false>(sums);
  }

 private:
  __device__ uint32_t t() const { return thread_ % 4; }
  __device__ int run_m() const { return thread_ / 4; }                                        // In a slab.
  __device__ int summed_n() const { return thread_ / 32 * 8 + n_of_quad(thread_ % 32 / 4); }  // In a half.
  __device__ void synchronize() const { named_barrier_wait(kFirstSlabBarrier + warpgroup_, 128); }

  // The lane's results for these eight m: two of the first half, then two of the second.
  __device__ __forceinline__ void scale(const Sums& sums, int m, float* results) const {
    if (m >= Traits::kTileM) return;  // The last slab may be half.
    float2 row;  // Spelled out, so that the compiler does not load all rows' scales at once.
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
                 : "=f"(row.x), "=f"(row.y)
                 : "r"(row_scales_ + 4 * (m + 2 * t())));
#pragma unroll
    for (int i = 0; i < 4; ++i) results[i] = columns_[i / 2].apply(sums[m / 2 + i] * (i % 2 ? row.y : row.x));
  }

  // In 16 bits the buffer holds two slabs. Each m is a line of eight runs, swizzled so that neither side has
  // bank conflicts. A run has its even n first, as the lanes do.
  static __device__ uint32_t place_of_run(uint32_t m, uint32_t run) {
    return m * 128 + (run ^ (m % 2 * 4 + m / 2 % 4)) * 16;
  }
  static __device__ uint4 interleave(uint4 v) {
    return {permute_bytes(v.x, v.z, 0x5410), permute_bytes(v.x, v.z, 0x7632), permute_bytes(v.y, v.w, 0x5410),
            permute_bytes(v.y, v.w, 0x7632)};
  }
  static __device__ uint4 deinterleave(uint4 v) {
    return {permute_bytes(v.x, v.y, 0x5410), permute_bytes(v.z, v.w, 0x5410), permute_bytes(v.x, v.y, 0x7632),
            permute_bytes(v.z, v.w, 0x7632)};
  }

  // The residual crosses the other way first, so that the sum is rounded only once.
  template <bool kGated>
  __device__ __forceinline__ void store_rounded(const Sums& sums) {
    constexpr int kHalves = kGated ? 1 : 2, kAhead = kSlabs < 3 ? kSlabs : 3;
    const uint16_t* const residual = static_cast<const uint16_t*>(p_.problem.fusion.residual.data);
    const bool adds = !kGated && residual;
    const int64_t step = int64_t{pitch_} * kSlabM;
    auto is_inside = [&](int slab, int h) { return slab * kSlabM + run_m() < rows_ && counts_[h] > 0; };
    uint4 ahead[kAhead][2] = {};  // A load takes longer than a slab.
    auto read_ahead = [&](int slab) {
#pragma unroll
      for (int h = 0; h < 2; ++h)
        load_streaming(ahead[slab % kAhead][h], residual + offset_ + step * slab + h * Traits::kHalfN,
                       is_inside(slab, h));
    };
    if (adds) {
#pragma unroll
      for (int slab = 0; slab < kAhead; ++slab) read_ahead(slab);
    }

    const uint32_t lane = thread_ % 32, matrices = buffer_ + place_of_run(lane / 16 * 8 + lane % 8,
                                                                          lane / 8 % 2 * 4 + thread_ / 32);
    const uint32_t runs[2] = {buffer_ + place_of_run(run_m(), t()), buffer_ + place_of_run(run_m(), 4 + t())};
    uint16_t* y = static_cast<uint16_t*>(epilogue_.y) + offset_;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab, y += step) {
      constexpr int kParts = Traits::kTileM < kSlabM ? 1 : 2;  // Of 16 m.
      const uint32_t side = slab % 2 * kSlabM * 128;
      if (slab * kSlabM >= rows_) break;
      float results[kParts][8] = {};
#pragma unroll
      for (int i = 0; i < 2 * kParts; ++i) scale(sums, slab * kSlabM + 8 * i, results[i / 2] + i % 2 * 4);
      if (adds) {
#pragma unroll
        for (int h = 0; h < 2; ++h) shared_at<uint4>(runs[h] + side) = deinterleave(ahead[slab % kAhead][h]);
        if (slab + kAhead < kSlabs) read_ahead(slab + kAhead);
        synchronize();
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          alignas(16) uint32_t words[4];
          load_transposed_matrices(matrices + side + part * 16 * 128, words);
          add_run(reinterpret_cast<const __nv_bfloat16*>(words), results[part]);
        }
      }
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        float* r = results[part];
#pragma unroll
        for (int i : {0, 1, 4, 5}) r[i] = kGated ? activate(Activation::kSilu, r[i]) * r[i + 2] : r[i];
        uint32_t words[4] = {};
#pragma unroll
        for (int i = 0; i < 4; i += 1 + kGated) words[i] = round_pair(DType::kBF16, r[2 * i], r[2 * i + 1]);
        store_transposed_matrices(matrices + side + part * 16 * 128, words);
      }
      synchronize();
#pragma unroll
      for (int h = 0; h < kHalves; ++h) {
        const uint4 run = interleave(shared_at<uint4>(runs[h] + side));
        // Written as an assignment, this becomes four stores.
        if (is_inside(slab, h)) __stwb(reinterpret_cast<uint4*>(y + h * Traits::kHalfN), run);
      }
    }
  }

  template <class T>
  static __device__ __forceinline__ void add_run(const T* run, float (&y)[8]) {
    float terms[8];
    elements::load_aligned(run, terms);
#pragma unroll
    for (int i = 0; i < 8; ++i) y[i] += terms[i];
  }

  // In float32 each m has the warpgroup's 32 n of one half, then those of the other, and a gap that keeps
  // both the writes and the reads free of bank conflicts.
  __device__ __forceinline__ void store_wide(const Sums& sums) {
    constexpr int kPitch = Fp8Tiling::kSlabBytes / kSlabM;
    const uint32_t written = buffer_ + 2 * t() * kPitch + summed_n() * 4,
                   runs = buffer_ + run_m() * kPitch + t() * 32;
#pragma unroll 1
    for (int first = 0; first < rows_; first += kSlabM, offset_ += int64_t{pitch_} * kSlabM) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {  // Registers have no run-time index.
        if (slab * kSlabM != first) continue;
        float results[kSlabM / 2] = {};
#pragma unroll
        for (int m = 0; m < kSlabM; m += 8) scale(sums, slab * kSlabM + m, results + m / 2);
#pragma unroll
        for (int i = 0; i < kSlabM / 2 && i < Traits::kAccumulators; ++i) {
          asm volatile(
              "st.shared.f32 [%0], %1;" ::"r"(written + (i / 4 * 8 + i % 2) * kPitch + i % 4 / 2 * 128),
              "f"(results[i])
              : "memory");
        }
      }
      synchronize();
      if (first + run_m() < rows_) p_.stores_vectors ? store_runs(runs) : store_elements(runs);
      synchronize();
    }
  }

  __device__ __forceinline__ void store_runs(uint32_t runs) const {
    float y[2][8];
#pragma unroll
    for (int h = 0; h < 2; ++h) elements::load_aligned(&shared_at<float>(runs + h * 128), y[h]);
    if (p_.gated) {
      auto gate = [&](Activation known) {
#pragma unroll
        for (int i = 0; i < 8; ++i) y[0][i] = activate(known, y[0][i]) * y[1][i];
      };
      const Activation activation =
          p_.problem.fusion.activation;  // A branch for each element would serialize them.
      activation == Activation::kSilu   ? gate(Activation::kSilu)
      : activation == Activation::kGelu ? gate(Activation::kGelu)
                                        : gate(Activation::kGeluTanh);
    }
    auto for_each_run = [&](DType type, auto visit) {
      auto each = [&](auto element) {
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          if (counts_[h] > 0) visit(element, offset_ + h * Traits::kHalfN, y[h]);
        }
      };
      type == DType::kBF16 ? each(__nv_bfloat16{}) : type == DType::kF16 ? each(__half{}) : each(float{});
    };
    if (const OptionalOperand residual = p_.problem.fusion.residual; residual.data) {
      for_each_run(residual.type, [&](auto element, int64_t at, float (&run)[8]) {
        add_run(static_cast<const decltype(element)*>(residual.data) + at, run);
      });
    }
    for_each_run(epilogue_.y_type, [&](auto element, int64_t at, float (&run)[8]) {
      elements::store_aligned(static_cast<decltype(element)*>(epilogue_.y) + at, run);
    });
  }

  // For rows at any address.
  __device__ __forceinline__ void store_elements(uint32_t runs) const {
    const Fusion& fusion = p_.problem.fusion;
#pragma unroll 1
    for (int i = 0; i < 16; ++i) {
      if (i % 8 >= (i < 8 ? counts_[0] : counts_[1])) continue;
      const int64_t at = offset_ + i / 8 * Traits::kHalfN + i % 8;
      float y = shared_at<float>(runs + i / 8 * 128 + i % 8 * 4);
      if (p_.gated) y = activate(fusion.activation, y) * shared_at<float>(runs + 128 + i * 4);
      if (fusion.residual.data) y += load_float<false>(fusion.residual, at);
      store_results<false>(epilogue_, at, 0, 1, y, 0);
    }
  }

  const Parameters& p_;
  const uint32_t row_scales_, warpgroup_, buffer_, thread_ = fresh_thread_index() % 128;
  Epilogue epilogue_;
  ColumnOperands columns_[2];
  int pitch_, rows_,
      counts_[2];   // counts_ is how many n remain, from the start of the thread's run in each half.
  int64_t offset_;  // Of its first run in y.
};

}  // namespace nvfp4::fp8
