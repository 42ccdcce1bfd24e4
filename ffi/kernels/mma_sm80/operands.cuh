// The operands of the mma kernel: how a warp loads a chunk of x and of weights, and multiplies them.
//
// Lane g,t has n = 2g and 2g + 1, m = g of each eight, and in each half of a chunk k = 32t to 32t + 31. Those
// are one 16-byte load of codes and two scale blocks.
#pragma once

#include <type_traits>

#include "kernels/common/m_tiles.cuh"
#include "kernels/common/unaligned.cuh"
#include "kernels/common/unpack.cuh"
#include "kernels/ptx/sm80.cuh"

namespace nvfp4::mma {

constexpr int kHalfK = kChunkK / 2, kLaneK = kHalfK / 4;

// A warp's chunk of x, for kFragments x 8 rows. It is copied in whole lines to the warp's own shared memory,
// a chunk ahead, and goes from there to registers as B fragments in the order of Unpack::strided. float32
// becomes two bfloat16 terms.
template <class X, int kFragments>
struct XChunk {
  static constexpr bool kFloat32 = std::is_same_v<X, float>;
  static constexpr int kTerms = kFloat32 ? 2 : 1;
  using Element = std::conditional_t<kFloat32, __nv_bfloat16, X>;

  static constexpr int kRowBytes = kChunkK * sizeof(X);
  static constexpr int kVectorK = 16 / sizeof(X);
  static constexpr int kLaneVectors = kLaneK / kVectorK;

  uint32_t pairs[2][4][kFragments][kTerms][4];  // [half][word of codes][..][..][values i and i + 4]

  // Reorders a lane's vectors, so that the eight lanes that read together have no bank conflict.
  static __device__ uint32_t swizzle(uint32_t m, uint32_t t) {
    return (m % 2 * 4 + t) * kLaneVectors / 8 * 16;
  }

  // Copies the chunk at `first_k` to `buffer`, asynchronously if kAligned. Past K it writes zeros. They meet
  // whatever codes are in the registers, which are always finite.
  template <bool kAligned>
  static __device__ __forceinline__ void copy(uint32_t buffer, const MatmulProblem& problem, MTile tile,
                                              uint32_t first_k, uint32_t lane) {
    const uint32_t k = problem.k, lane_k = first_k + lane * kVectorK;
    const X* from = static_cast<const X*>(problem.x) + (uint64_t{uint32_t(tile.begin)} * k + lane_k);
    uint32_t to = buffer + (lane * 16 ^ swizzle(0, lane / kLaneVectors % 4));
#pragma unroll(kAligned&& kFragments > 1 ? 4 : 1)
    for (int m = 0; m < tile.size; ++m, from += k, to = (to ^ swizzle(1, 0)) + kRowBytes) {
#pragma unroll
      for (int i = 0; i < kTerms; ++i) {
        const uint32_t step = i * 32 * kVectorK;
        const bool inside = lane_k + step < k;
        if constexpr (kAligned) {
          copy_async<16>(to + i * 512, from + step, inside);
        } else {
          shared_at<uint4>(to + i * 512) =
              inside ? load_vector(problem, tile.begin + m, lane_k + step) : uint4{};
        }
      }
    }
    commit_copies();
  }

  // Waits for the copy and reads it. Lanes past the tile's rows read stale ones, whose results are dropped.
  __device__ __forceinline__ void read(uint32_t buffer, uint32_t buffer_rows, uint32_t lane) {
    const uint32_t m = lane / 4 & buffer_rows - 1;
    const uint32_t first = buffer + m * kRowBytes + lane % 4 * kLaneVectors * 16 + swizzle(m, lane % 4);
    wait_copies<0>();
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
#pragma unroll
        for (int fragment = 0; fragment < kFragments; ++fragment) {
          auto vector = [&](int i) {
            return shared_at<uint4>((first ^ i * 16) + (16 * fragment + half) * kRowBytes / 2);
          };
          auto& terms = pairs[half][word][fragment];
          if constexpr (kFloat32) {
            split(vector(2 * word), vector(2 * word + 1), terms);
          } else {
            interleave(vector(word), terms[0]);
          }
        }
      }
    }
    __syncwarp();
  }

 private:
  // The kVectorK values of x from (m, k) on, at any address. A split float32 is added up again, exactly.
  static __device__ __forceinline__ uint4 load_vector(const MatmulProblem& problem, uint64_t m, uint32_t k) {
    if (!kFloat32 || !problem.x_is_split)
      return load_16_bytes(static_cast<const X*>(problem.x) + m * problem.k + k);
    const uint16_t* const terms = static_cast<const uint16_t*>(problem.x) + 2 * m * problem.k + k;
    const uint64_t high = load_global<uint64_t, false>(terms),
                   low = load_global<uint64_t, false>(terms + problem.k);
    auto value = [&](int i) {
      return __float_as_uint(__uint_as_float(high >> 16 * i << 16) + __uint_as_float(low >> 16 * i << 16));
    };
    return {value(0), value(1), value(2), value(3)};
  }

  // The high term is truncated, not rounded, so that it cannot overflow.
  static __device__ __forceinline__ void split(uint4 first, uint4 second, uint32_t (&terms)[kTerms][4]) {
    const uint32_t a[4] = {first.x, first.y, first.z, first.w},
                   b[4] = {second.x, second.y, second.z, second.w};
    auto remainder = [](uint32_t bits) { return __uint_as_float(bits) - __uint_as_float(bits & 0xFFFF0000); };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      terms[0][i] = permute_bytes(a[i], b[i], 0x7632);
      terms[kTerms - 1][i] = round_pair(DType::kBF16, remainder(a[i]), remainder(b[i]));
    }
  }
};

// A warp's chunk of a tile of weights, which goes from global memory straight to registers.
struct WeightChunk {
  uint4 codes[2][2] = {};  // [half][n]
  uint32_t scales[2][2] = {};

  // The pointers are to this lane's first k at n = 0, and `k_left` counts from there to the end of K. Past
  // that, the registers stay as they are. An n past `last_n` loads that one again.
  template <bool kAligned>
  __device__ __forceinline__ void load(const uint8_t* lane_codes, const uint8_t* lane_scales, int k_left,
                                       uint32_t first_n, uint32_t last_n, uint32_t code_pitch,
                                       uint32_t scale_pitch) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const uint64_t n = min(first_n + r, last_n);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const bool inside = k_left > half * kHalfK;
        const uint8_t* const code_address = lane_codes + n * code_pitch + half * kHalfK / 2;
        const uint8_t* const scale_address = lane_scales + n * scale_pitch + half * kHalfK / 16;
        if constexpr (kAligned) {
          load_streaming(codes[half][r], code_address, inside);
          load_two_bytes(scales[half][r], scale_address, inside);
        } else if (inside) {
          codes[half][r] = load_16_bytes(code_address);
          scales[half][r] = load_global<uint16_t, false>(scale_address);
        }
      }
    }
  }
};

template <class X, int kFragments>
__device__ __forceinline__ void multiply(const WeightChunk& weights, const XChunk<X, kFragments>& x,
                                         float4 (&accumulators)[kFragments]) {
  using Chunk = XChunk<X, kFragments>;
  using T = typename Chunk::Element;
  // An MMA waits for the last one on its accumulator, so they rotate over several. With one MMA for each
  // unpacked fragment, the unpacking hides that wait.
  constexpr int kChains = kFragments * Chunk::kTerms == 1 ? 1 : 4 / kFragments;
  float4 chains[kFragments][kChains] = {};
#pragma unroll
  for (int fragment = 0; fragment < kFragments; ++fragment) chains[fragment][0] = accumulators[fragment];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    typename Unpack<T>::Pair scales[2];
#pragma unroll
    for (int r = 0; r < 2; ++r)
      scales[r] = Unpack<T>::scales(permute_bytes(weights.scales[half][r], 0, 0x4140));
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      uint32_t w[2][4];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const uint4 c = weights.codes[half][r];
        Unpack<T>::strided(word == 0 ? c.x : word == 1 ? c.y : word == 2 ? c.z : c.w, w[r]);
#pragma unroll
        for (auto& pair : w[r]) pair = times_scale(pair, scales[r], word / 2);
      }
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
#pragma unroll
        for (int fragment = 0; fragment < kFragments; ++fragment) {
#pragma unroll
          for (int term = 0; term < Chunk::kTerms; ++term) {
            const auto& b = x.pairs[half][word][fragment][term];
            float4& chain = chains[fragment][(i / 2 * Chunk::kTerms + term) % kChains];
            mma_sync<T>(chain, {w[0][i], w[1][i], w[0][i + 1], w[1][i + 1]}, b[i], b[i + 1]);
          }
        }
      }
    }
  }
#pragma unroll
  for (int fragment = 0; fragment < kFragments; ++fragment) {
    accumulators[fragment] = chains[fragment][0];
#pragma unroll
    for (int i = 1; i < kChains; ++i) accumulators[fragment] = accumulators[fragment] + chains[fragment][i];
  }
}

}  // namespace nvfp4::mma
