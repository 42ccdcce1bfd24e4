// The operands of the mma kernel: how a warp loads a chunk of x and of weights, and multiplies them.
//
// Lane g,t has weight rows 2g and 2g + 1 (if gated, row g of gate and of up), m = g of each eight, and in
// each half of a chunk k = 32t to 32t + 31. Those are one 16-byte load of codes and two scale blocks.
#pragma once

#include <type_traits>

#include "kernels/common/unaligned.cuh"
#include "kernels/common/unpack.cuh"
#include "kernels/mma_sm80/bits.cuh"
#include "kernels/mma_sm80/norm.cuh"
#include "kernels/ptx/sm80.cuh"

namespace nvfp4::mma {

constexpr int kHalfK = kChunkK / 2, kLaneK = kHalfK / 4;

// With 16 warps, registers are short. This is then read again at each call, so that what follows from it
// takes none during the main loop.
template <class C>
__device__ __forceinline__ uint32_t lane_index() {
  if (C::kFragments > 1) return threadIdx.x;
  uint32_t lane;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(lane));
  return lane;
}

// A warp's chunk of x, for kFragments x 8 rows. It is copied in whole lines to the warp's own shared memory,
// a chunk ahead, and goes from there to registers as B fragments in the order of Unpack::strided. float32
// becomes two bfloat16 terms.
template <class C>
struct XChunk {
  using X = typename C::X;
  static constexpr int kFragments = C::kFragments;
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

  // Copies the chunk at `first_k` to `buffer`, asynchronously if aligned. Past K it writes zeros. They meet
  // whatever codes are in the registers, which are always finite. If kGathers, lane m has the row of x for m.
  static __device__ __forceinline__ void copy(uint32_t buffer, const Parameters& p, MTile tile, int lane_row,
                                              uint32_t first_k) {
    const uint32_t lane = lane_index<C>(), lane_k = first_k + lane * kVectorK;
    uint32_t to = buffer + (lane * 16 ^ swizzle(0, lane / kLaneVectors % 4));
    auto start_of = [&](uint32_t row) { return static_cast<const X*>(p.x) + (uint64_t{row} * p.k + lane_k); };
    const X* from = start_of(tile.begin);
#pragma unroll(C::kAligned&& kFragments > 1 ? 4 : 1)
    for (int m = 0; m < tile.size; ++m, from += p.k, to = (to ^ swizzle(1, 0)) + kRowBytes) {
      const uint32_t row = C::kGathers ? __shfl_sync(~0u, lane_row, m) : tile.begin + m;
      if (C::kGathers) from = start_of(row);
#pragma unroll
      for (int i = 0; i < kTerms; ++i) {
        const uint32_t step = i * 32 * kVectorK;
        const bool inside = lane_k + step < p.k;
        if (kFloat32 && !C::kAligned && p.problem.x_is_split) {
          shared_at<uint4>(to + i * 512) = inside ? load_split(p, row, lane_k + step) : uint4{};
        } else {
          copy_vector<C::kAligned>(to + i * 512, from + step, inside);
        }
      }
    }
  }

  // Waits for the copy and reads it. Lanes past the tile's rows read stale ones, whose results are dropped.
  __device__ __forceinline__ void read(uint32_t buffer, uint32_t buffer_rows, int rows, Norm<C>& norm) {
    const uint32_t lane = threadIdx.x, m = lane / 4 & buffer_rows - 1;
    const uint32_t first = buffer + m * kRowBytes + lane % 4 * kLaneVectors * 16 + swizzle(m, lane % 4);
    wait_copies<0>();
    __syncwarp();
    if constexpr (!std::is_same_v<X, __nv_bfloat16>) {
      norm.apply_in_place(rows, [&](uint32_t row, uint32_t vector) {
        return buffer + row * kRowBytes + (vector * 16 ^ swizzle(row, vector / kLaneVectors % 4));
      });
    }
    uint4 vectors[8][kFragments][kTerms];
#pragma unroll
    for (int run = 0; run < 8; ++run) {
#pragma unroll
      for (int fragment = 0; fragment < kFragments; ++fragment) {
#pragma unroll
        for (int i = 0; i < kTerms; ++i) {
          vectors[run][fragment][i] = shared_at<uint4>((first ^ (run % 4 * kTerms + i) * 16) +
                                                       (16 * fragment + run / 4) * kRowBytes / 2);
        }
      }
    }
    if constexpr (std::is_same_v<X, __nv_bfloat16>) norm.apply(vectors);
#pragma unroll
    for (int run = 0; run < 8; ++run) {
#pragma unroll
      for (int fragment = 0; fragment < kFragments; ++fragment) {
        auto& terms = pairs[run / 4][run % 4][fragment];
        if constexpr (kFloat32) {
          split(vectors[run][fragment][0], vectors[run][fragment][1], terms);
        } else {
          interleave(vectors[run][fragment][0], terms[0]);
        }
      }
    }
    __syncwarp();
  }

 private:
  // Four values of a split float32 x from (m, k) on, added up again, exactly.
  static __device__ __forceinline__ uint4 load_split(const Parameters& p, uint64_t m, uint32_t k) {
    const uint16_t* const terms = static_cast<const uint16_t*>(p.x) + 2 * m * p.k + k;
    const uint64_t high = load_global<uint64_t, false>(terms),
                   low = load_global<uint64_t, false>(terms + p.k);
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
};

// Loads a lane's part of a chunk, given its two rows. Where a half is not `inside` K, the registers stay as
// they are.
template <bool kAligned>
__device__ __forceinline__ void load_chunk(WeightChunk& to, const uint8_t* const (&codes)[2],
                                           const uint8_t* const (&scales)[2], const bool (&inside)[2]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const uint8_t *const own_codes = codes[r] + half * kHalfK / 2, *const own_scales =
                                                                         scales[r] + half * kHalfK / 16;
      if constexpr (kAligned) {
        load_streaming(to.codes[half][r], own_codes, inside[half]);
        load_two_bytes(to.scales[half][r], own_scales, inside[half]);
      } else if (inside[half]) {
        to.codes[half][r] = load_16_bytes(own_codes);
        to.scales[half][r] = load_global<uint16_t, false>(own_scales);
      }
    }
  }
}

// Where a lane's next chunk of weights lies.
template <class C>
class WeightCursor {
 public:
  // At weight row `first_row` of the warp, and the chunk at `first_k`. That may be past K, and then loads
  // nothing.
  __device__ __forceinline__ void start(const Parameters& p, uint32_t group, uint32_t first_row,
                                        uint32_t first_k) {
    const uint32_t lane = lane_index<C>();
    const uint32_t k_block = first_k / 16 + lane % 4 * (kLaneK / 16);
    block_ = (first_row / 2 + lane / 4) * p.pair_blocks + k_block;
    last_block_ = p.result<C>().last_row_block + k_block;
    end_ = p.result<C>().last_row_block + p.row_blocks;
    const uint64_t matrix = uint64_t{group * uint32_t(p.result<C>().weight.group_rows)} * p.row_blocks;
#pragma unroll
    for (int r = 0; r < 2; ++r)
      codes_[r] = p.weight<C>(r).codes + matrix * 8, scales_[r] = p.weight<C>(r).block_scales + matrix;
  }

  // Moves on by this many blocks, of which `along_k` are along K.
  __device__ __forceinline__ void advance(uint32_t blocks, uint32_t along_k) {
    block_ += blocks, last_block_ += along_k;
  }

  // A row past the last loads that one again.
  __device__ __forceinline__ void load(const Parameters& p, WeightChunk& to) const {
    const uint64_t first = min(block_, last_block_), second = min(block_ + p.second_row_blocks, last_block_);
    load_chunk<C::kAligned>(to, {codes_[0] + first * 8, codes_[1] + second * 8},
                            {scales_[0] + first, scales_[1] + second},
                            {last_block_ < end_, last_block_ + kHalfK / 16 < end_});
  }

 private:
  const uint8_t *codes_[2], *scales_[2];
  uint32_t block_, last_block_, end_;  // The second is at the same k in the matrix's last row.
};

template <class C>
__device__ __forceinline__ void multiply(const WeightChunk& weights, const XChunk<C>& x,
                                         float4 (&accumulators)[C::kFragments]) {
  using Chunk = XChunk<C>;
  constexpr int kFragments = C::kFragments;
  using T = typename Chunk::Element;
  // An MMA waits for the last one on its accumulator, so they rotate over several. With one MMA for each
  // unpacked fragment, the unpacking hides that wait, and with four, x leaves no registers for more.
  constexpr int kChains = kFragments * Chunk::kTerms % 4 == 2 ? 4 / kFragments : 1;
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
