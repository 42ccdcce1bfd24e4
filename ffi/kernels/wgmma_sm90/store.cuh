// Runs the epilogue on the wgmma kernel's accumulators, and stores y.
//
// A fragment is a lane's four accumulators for eight m: n = 2g and 2g + 1 of its warp, m = 2t and 2t + 1.
#pragma once

#include <type_traits>

#include "kernels/common/unpack.cuh"
#include "kernels/wgmma_sm90/schedule.cuh"

namespace nvfp4::wgmma {

template <int kCount>
__device__ __forceinline__ float4 fragment(const float (&accumulators)[kCount], int i) {
  return {accumulators[4 * i], accumulators[4 * i + 1], accumulators[4 * i + 2], accumulators[4 * i + 3]};
}

// Stores one warp's 16 n of a tile. The eight lanes that share an m write a whole 32-byte sector together.
template <class T>
class TileStore {
 public:
  // Issues the epilogue's loads for the n that `warp` accumulated.
  __device__ TileStore(const Parameters& p, Tile tile, int warp)
      : p_(p),
        m_(tile.m),
        n_(tile.n_begin + warp * 16 + threadIdx.x % 32 / 4 * 2),
        loads_{load(n_), load(n_ + 1)} {}

  // Stores fragment_at(i) for i = first, first + stride, ... below `end`.
  template <int kUnroll, class FragmentAt>
  __device__ __forceinline__ void store(int first, int stride, int end, FragmentAt fragment_at) const {
    const Epilogue& epilogue = p_.problem.epilogue;
    const uint32_t pitch = p_.problem.n, t = threadIdx.x % 4;
    if (n_ >= pitch) return;
    const ColumnOperands even = loads_[0].get(epilogue), odd = loads_[1].get(epilogue);
    constexpr float kUnit = Unpack<T>::kUnit;
    constexpr DType kType = std::is_same_v<T, __half> ? DType::kF16 : DType::kBF16;
    const uint64_t origin = uint64_t(m_.begin) * pitch + n_;

    if (p_.stores_words) {
      const uint64_t first_word = origin / 2 + uint64_t{t} * pitch;
      const int rows = m_.size - 2 * t;
      auto store_row = [&](int m, float left, float right) {
        if (m >= rows) return;
        store_result_word<kType>(epilogue, first_word + uint64_t{pitch / 2} * m, even.apply(left * kUnit),
                                 odd.apply(right * kUnit));
      };
#pragma unroll kUnroll
      for (int i = first; i < end; i += stride) {
        const float4 v = fragment_at(i);
        store_row(8 * i, v.x, v.z), store_row(8 * i + 1, v.y, v.w);
      }
      return;
    }
    const int columns = pitch - n_;
    auto store_row = [&](int m, float left, float right) {
      store_results</*kAligned=*/true>(epilogue, origin + uint64_t(m) * pitch, 1, m < m_.size ? columns : 0,
                                       even.apply(left * kUnit), odd.apply(right * kUnit));
    };
#pragma unroll kUnroll
    for (int i = first; i < end; i += stride) {
      const float4 v = fragment_at(i);
      const bool adds_terms = p_.terms == 2;
      store_row(adds_terms ? 4 * i + t : 8 * i + 2 * t, adds_terms ? v.x + v.y : v.x,
                adds_terms ? v.z + v.w : v.z);
      if (!adds_terms) store_row(8 * i + 2 * t + 1, v.y, v.w);
    }
  }

 private:
  using Load = ColumnLoad</*kAligned=*/true>;

  __device__ Load load(int n) const {
    return {p_.problem.epilogue, m_.group * p_.problem.n + n, n < p_.problem.n};
  }

  const Parameters& p_;
  const MTile m_;
  const int n_;
  const Load loads_[2];
};

}  // namespace nvfp4::wgmma
