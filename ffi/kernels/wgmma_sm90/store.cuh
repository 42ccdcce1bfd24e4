// Runs the epilogue on the wgmma kernel's sums, and stores y.
//
// A fragment's two m are two rows of y, or the two terms of one float32 row. With a gate, lanes that are 16
// apart swap halves, and each then has gate and up for one row.
//
// The common cases are unrolled. The others, and sums over a split K, loop over batches of fragments: each
// tile that is compiled would otherwise repeat every form for every fragment.
#pragma once

#include <type_traits>

#include "kernels/common/unpack.cuh"
#include "kernels/ptx/global_sm80.cuh"
#include "kernels/wgmma_sm90/schedule.cuh"

namespace nvfp4::wgmma {

// A fragment is a lane's four accumulators for eight m: its two adjacent n, and m = 2t and 2t + 1.
template <int kCount>
__device__ __forceinline__ float4 fragment(const float (&accumulators)[kCount], int i) {
  return {accumulators[4 * i], accumulators[4 * i + 1], accumulators[4 * i + 2], accumulators[4 * i + 3]};
}

// The first of a lane's two columns of y, and the weight that they come from.
struct LaneColumns {
  uint32_t n, weight;

  __device__ LaneColumns(const Parameters& p, const Tile& tile, uint32_t slot, uint32_t warp)
      : n(tile.column(p, slot) + lane_column(p, warp)),
        weight(tile.weight + (p.forms & kGated && is_up_lane())) {}
};

// Brings what a TileStore will load into L2.
__device__ __forceinline__ void prefetch_epilogue(const Parameters& p, const Tile& tile,
                                                  LaneColumns columns) {
  const Weight& weight = p.problem.fusion.weights[columns.weight];
  prefetch_column(weight.epilogue, tile.m.group * weight.group_rows + min(columns.n, weight.n - 1));
}

__device__ __forceinline__ void prefetch_residual(const Parameters& p, const Tile& tile,
                                                  LaneColumns columns) {
  const Weight& weight = p.problem.fusion.weights[0];
  const OptionalOperand& residual = p.problem.fusion.residual;
#pragma unroll 1
  for (uint32_t first = 0; first < tile.m.size; first += 32) {
    const uint32_t row = tile.m.begin + min(first + threadIdx.x % 32, tile.m.size - 1);
    const uint64_t index = uint64_t{row} * weight.n + min(columns.n, weight.n - 1);
    prefetch_to_l2(static_cast<const char*>(residual.data) + index * size_of(residual.type));
  }
}

// Registers cannot be indexed, so this branches to the code for each batch. It also takes the operands' unit
// out.
template <class Traits, int kFirst = 0, int kEnd = Traits::kFragments / Traits::kFragmentBatch>
__device__ __forceinline__ void select_batch(const float (&accumulators)[Traits::kAccumulators],
                                             uint32_t batch, float4 (&sums)[Traits::kFragmentBatch]) {
  constexpr int kMiddle = (kFirst + kEnd) / 2;
  if constexpr (kEnd - kFirst == 1) {
#pragma unroll
    for (int i = 0; i < Traits::kFragmentBatch; ++i) {
      const float* const from = accumulators + 4 * (kFirst * Traits::kFragmentBatch + i);
      asm volatile("mul.f32 %0, %4, %8; mul.f32 %1, %5, %8; mul.f32 %2, %6, %8; mul.f32 %3, %7, %8;"
                   : "=f"(sums[i].x), "=f"(sums[i].y), "=f"(sums[i].z), "=f"(sums[i].w)
                   : "f"(from[0]), "f"(from[1]), "f"(from[2]), "f"(from[3]),
                     "f"(Unpack<typename Traits::T>::kUnit));
    }
  } else if (batch < kMiddle) {
    select_batch<Traits, kFirst, kMiddle>(accumulators, batch, sums);
  } else {
    select_batch<Traits, kMiddle, kEnd>(accumulators, batch, sums);
  }
}

template <class Traits>
class TileStore {
  using T = typename Traits::T;
  static constexpr int kBatch = Traits::kFragmentBatch;

 public:
  // Issues the epilogue's first loads. It will store from `first_batch` on.
  __device__ TileStore(const Parameters& p, const Tile& tile, LaneColumns columns, uint32_t first_batch)
      : p_(p),
        result_(p.problem.fusion.weights[tile.weight].epilogue),
        y_(result_.y),
        pitch_(p.problem.fusion.weights[tile.weight].n),
        loads_{load_column(columns, tile.m.group, 0), load_column(columns, tile.m.group, 1)},
        bias_type_(p.problem.fusion.weights[columns.weight].epilogue.bias.type),
        has_odd_(columns.n + 1 < pitch_) {
    const bool is_up = p.forms & kGated && is_up_lane();
    const uint32_t row = (first_batch * kBatch * 8 + threadIdx.x % 4 * 2 >> p.terms - 1) + is_up;
    rows_ = columns.n < pitch_ && !(is_up && p.terms == 2) ? tile.m.size - row : 0;
    offset_ = uint64_t{tile.m.begin + row} * pitch_ + columns.n;
    if (p.forms & kResidual && p.stores == Stores::kWords) load_residual(0, residual_);
  }

  __device__ bool has_unrolled_words() const { return p_.unrolled < Unrolled::kFloatPairs; }

  // Stores fragment_at(0), fragment_at(1), and so on, which are in the operands' unit.
  template <int kBatches, class FragmentAt>
  __device__ __forceinline__ void store_unrolled_words(FragmentAt fragment_at) const {
    if (p_.unrolled == Unrolled::kWords) return store_words<kBatches, false>(fragment_at);
    if (p_.unrolled == Unrolled::kWordsWithResidual) return store_words<kBatches, true>(fragment_at);
    store_gated_words<kBatches * kBatch>(fragment_at);
  }

  // Stores the whole tile.
  __device__ __forceinline__ void store(const float (&accumulators)[Traits::kAccumulators]) {
    if (has_unrolled_words())
      return store_unrolled_words<Traits::kFragments / kBatch>(
          [&](int i) { return fragment(accumulators, i); });
    if (p_.unrolled == Unrolled::kFloatPairs) return store_float_pairs(accumulators);
#pragma unroll 1
    for (uint32_t batch = 0; batch < Traits::kFragments / kBatch && __any_sync(~0u, rows_ > 0); ++batch) {
      float4 sums[kBatch];
      select_batch<Traits>(accumulators, batch, sums);
      store_batch(sums);
    }
  }

  // Stores the next batch, in any case.
  __device__ __forceinline__ void store_batch(const float4 (&sums)[kBatch]) {
    const ColumnOperands even = column(0), odd = column(1);
    Rows rows;
    for_each(2, [&](int i, int r) {
      rows[i][r] = r ? float2{sums[i].y, sums[i].w} : float2{sums[i].x, sums[i].z};
    });
    if (p_.terms == 2) for_each(1, [&](int i, int) { rows[i][0] = rows[i][1] = rows[i][0] + rows[i][1]; });
    for_each(2, [&](int i, int r) { rows[i][r] = {even.apply(rows[i][r].x), odd.apply(rows[i][r].y)}; });
    if (p_.forms & kGated) gate(rows);
    write(rows);
    next_batch();
  }

 private:
  using Load = ColumnLoad</*kAligned=*/true>;
  using Rows = float2[kBatch][2];
  using Words = uint32_t[kBatch][2];
  static constexpr float kUnit = Unpack<T>::kUnit;

  template <int kFragments, class FragmentAt>
  __device__ __forceinline__ void store_gated_words(FragmentAt fragment_at) const {
    const ColumnOperands even = column(0), odd = column(1);
    T* const first = static_cast<T*>(y_) + offset_;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const float4 v = fragment_at(i);
      float2 rows[2] = {{even.apply(v.x * kUnit), odd.apply(v.z * kUnit)},
                        {even.apply(v.y * kUnit), odd.apply(v.w * kUnit)}};
      swap_halves(rows);
      store_if(row_at(first, 8 * i),
               narrow({sigmoid_gate(rows[0].x) * rows[1].x, sigmoid_gate(rows[0].y) * rows[1].y}),
               8 * i < rows_);
    }
  }

  __device__ __forceinline__ void store_float_pairs(const float (&accumulators)[Traits::kAccumulators]) {
    const ColumnOperands even = column(0), odd = column(1);
#pragma unroll
    for (int batch = 0; batch < Traits::kFragments / kBatch; ++batch, next_batch()) {
      for_each_address(static_cast<float*>(y_), 0, [&](int i, int r, float* to, bool inside) {
        const float* const from = accumulators + 4 * (batch * kBatch + i) + r;
        float2 v = {from[0], from[2]};
        if (r == 0 && !p_.two_rows) v = v + float2{from[1], from[3]};
        store_if(to, float2{even.apply(v.x * kUnit), odd.apply(v.y * kUnit)}, inside);
      });
    }
  }

  template <int kBatches, bool kHasResidual, class FragmentAt>
  __device__ __forceinline__ void store_words(FragmentAt fragment_at) const {
    constexpr int kAhead = std::min(kBatches, Traits::kResidualsAhead / kBatch);
    const ColumnOperands even = column(0), odd = column(1);
    Words residual[kBatches] = {};
    if (kHasResidual) {
      for_each(2, [&](int i, int r) { residual[0][i][r] = residual_[i][r]; });
#pragma unroll
      for (int batch = 1; batch < kAhead; ++batch) load_residual<true>(batch, residual[batch]);
    }
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      for_each_address<true>(static_cast<T*>(y_), batch, [&](int i, int r, T* to, bool inside) {
        const float4 sums = fragment_at(batch * kBatch + i);
        float2 v = {even.apply((r ? sums.y : sums.x) * kUnit), odd.apply((r ? sums.w : sums.z) * kUnit)};
        if (kHasResidual) v = v + widen(residual[batch][i][r]);
        store_if(to, narrow(v), inside);
      });
      if (kHasResidual && batch + kAhead < kBatches)
        load_residual<true>(batch + kAhead, residual[batch + kAhead]);
    }
  }

  __device__ uint32_t step() const { return 8 >> p_.terms - 1; }  // The rows of y in a fragment.

  __device__ void next_batch() {
    offset_ += uint64_t{kBatch * step()} * pitch_;
    rows_ = from_here(rows_ - kBatch * step());
  }

  __device__ ColumnOperands column(int i) const { return loads_[i].get({nullptr, {nullptr, bias_type_}}); }

  template <class Visit>
  static __device__ __forceinline__ void for_each(int rows, Visit visit) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
#pragma unroll
      for (int r = 0; r < rows; ++r) visit(i, r);
    }
  }

  template <class Element>
  __device__ __forceinline__ Element* row_at(Element* first, uint32_t row) const {
    return reinterpret_cast<Element*>(reinterpret_cast<uintptr_t>(first) +
                                      uint64_t{row} * uint32_t(pitch_ * sizeof(Element)));
  }

  // Calls visit(i, r, address, whether it lies in y) for the rows of the batch that is `ahead` of this one.
  template <bool kCommon = false, class Element, class Visit>
  __device__ __forceinline__ void for_each_address(Element* array, int ahead, Visit visit) const {
    const int rows[2] = {rows_, kCommon || p_.two_rows ? rows_ - 1 : 0};
    for_each(2, [&](int i, int r) {
      const int row = (ahead * kBatch + i) * (kCommon ? 8 : step());
      visit(i, r, row_at(array + offset_, row + r), row < rows[r]);
    });
  }

  __device__ Load load_column(LaneColumns columns, uint32_t group, uint32_t i) const {
    const Weight& weight = p_.problem.fusion.weights[columns.weight];
    return {weight.epilogue, group * weight.group_rows + columns.n + i, columns.n + i < pitch_};
  }

  template <bool kCommon = false>
  __device__ __forceinline__ void load_residual(int ahead, Words& to) const {
    for_each_address<kCommon>(
        static_cast<const T*>(p_.problem.fusion.residual.data), ahead,
        [&](int i, int r, const T* from, bool inside) { load_if(to[i][r], from, inside); });
  }

  // Turns a lane's two rows into gate and up of one.
  static __device__ __forceinline__ void swap_halves(float2 (&rows)[2]) {
    const float2 given = is_up_lane() ? rows[0] : rows[1];
    const float2 taken = {__shfl_xor_sync(~0u, given.x, 16), __shfl_xor_sync(~0u, given.y, 16)};
    rows[0] = is_up_lane() ? taken : rows[0], rows[1] = is_up_lane() ? rows[1] : taken;
  }

  // `activate` for SiLU and for GELU's tanh form, with no branch between them.
  __device__ __forceinline__ float sigmoid_gate(float gate) const {
    float power, inverse;
    asm("ex2.approx.ftz.f32 %0, %1;"
        : "=f"(power)
        : "f"(gate * fmaf(gate * p_.gate_cubic, gate, p_.gate_linear)));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1 + power));
    return gate * inverse;
  }

  // Leaves activation(gate) * up in each fragment's first row.
  __device__ __forceinline__ void gate(Rows& rows) const {
    for_each(1, [&](int i, int) { swap_halves(rows[i]); });
    auto apply = [&](auto f) {
      for_each(1, [&](int i, int) {
        rows[i][0] = {f(rows[i][0].x) * rows[i][1].x, f(rows[i][0].y) * rows[i][1].y};
      });
    };
    if (p_.problem.fusion.activation == Activation::kGelu)
      return apply([](float g) { return activate(Activation::kGelu, g); });
    apply([&](float g) { return sigmoid_gate(g); });
  }

  __device__ __forceinline__ void write(Rows& rows) {
    if (p_.stores == Stores::kWords) {
      if (p_.forms & kResidual) {
        for_each(2, [&](int i, int r) { rows[i][r] = rows[i][r] + widen(residual_[i][r]); });
        load_residual(1, residual_);
      }
      for_each_address(static_cast<T*>(y_), 0,
                       [&](int i, int r, T* to, bool inside) { store_if(to, narrow(rows[i][r]), inside); });
    } else if (p_.stores == Stores::kFloatPairs) {
      for_each_address(static_cast<float*>(y_), 0,
                       [&](int i, int r, float* to, bool inside) { store_if(to, rows[i][r], inside); });
    } else {
      write_elements(rows);
    }
  }

  // The rare cases, in little code: the rows move up, one at a time, to be stored from the first place.
  __device__ __forceinline__ void write_elements(Rows& rows) const {
    const OptionalOperand& residual = p_.problem.fusion.residual;
    float2* const queue = &rows[0][0];
#pragma unroll 1
    for (int item = 0; item < 2 * kBatch; ++item) {
      const int row = item / 2 * step() + item % 2;
      if (row < rows_ && (item % 2 == 0 || p_.two_rows)) {
        const uint64_t offset = offset_ + uint64_t{uint32_t(row)} * pitch_;
        float2 v = queue[0];
        if (residual.data)
          v = v + float2{load_float<true>(residual, offset), load_float<true>(residual, offset + has_odd_)};
        store_results</*kAligned=*/true>(result_, offset, 1, 1 + has_odd_, v.x, v.y);
      }
#pragma unroll
      for (int i = 1; i < 2 * kBatch; ++i) queue[i - 1] = queue[i];
    }
  }

  static constexpr bool kIsHalf = std::is_same_v<T, __half>;

  static __device__ uint32_t narrow(float2 v) {
    return round_pair(kIsHalf ? DType::kF16 : DType::kBF16, v.x, v.y);
  }

  static __device__ float2 widen(uint32_t word) {
    if constexpr (kIsHalf) return __half22float2(bit_cast<__half2>(word));
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xFFFF0000)};
  }

  const Parameters& p_;
  const Epilogue& result_;
  void* const y_;
  const uint32_t pitch_;
  const Load loads_[2];
  const DType bias_type_;
  const bool has_odd_;
  int rows_;         // From the lane's next row to the tile's end.
  uint64_t offset_;  // Of that row's first column, in y.
  Words residual_ = {};
};

}  // namespace nvfp4::wgmma
