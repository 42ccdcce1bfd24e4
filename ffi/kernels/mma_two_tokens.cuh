// A cheaper way through a chunk for one or two tokens, which leave six of the MMA's eight columns idle.
//
// Column 2t + token gets only what lane t of each four holds, so a lane's results are the sums over its own
// scale block, and the block scales can wait until after the MMA. The codes then need no multiplication, and
// as float16 they unpack in fewer steps. So bfloat16 x is brought into float16's range by a power of two,
// where that is exact.
#pragma once

#include <type_traits>

#include "kernels/mma_operands.cuh"

namespace nvfp4 {

template <class X>
class TwoTokens {
  using Chunk = Activations<X, 1>;

 public:
  // The buffer's rows 0 and 1 have arrived, and rows 2 and 3 take their float16 form. Returns false, in every
  // lane, if some value has none: it is over 2^31 times smaller than its chunk's largest.
  __device__ __forceinline__ bool receive(uint32_t buffer, int tokens, uint32_t lane) {
    bool exact = true;
#pragma unroll 1
    for (int token = 0; token < tokens; ++token) {
      const uint32_t own =
          buffer + token * Chunk::kRowBytes + (lane * 16 ^ Chunk::swizzle(token, lane / 4 % 4));
      uint32_t pairs[4];
      const float unit = convert(shared_at<uint4>(own), pairs, exact);
      shared_at<uint4>(own + 2 * Chunk::kRowBytes) = {pairs[0], pairs[1], pairs[2], pairs[3]};
      if (lane % 2 == token) unit_ = unit;
    }
    if (!__all_sync(~0u, exact)) return false;
    __syncwarp();

    const uint32_t token = lane / 4 % 2, t = lane % 4;
    const uint32_t run = buffer + (2 + token) * Chunk::kRowBytes + t * 64 + Chunk::swizzle(token, t);
    if (lane / 8 == t && token < tokens) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        pairs_[i / 4][i % 4] = shared_at<uint4>((run ^ i % 4 * 16) + i / 4 * Chunk::kRowBytes / 2);
      }
    }
    __syncwarp();
    return true;
  }

  // Adds to `sum`, which in lane g,t is that of row 2g + t / 2 and token t % 2, in the units of Unpack<X>.
  __device__ __forceinline__ float multiply(const Weights& weights, float sum, uint32_t lane) const {
    float4 sums = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float2 scales[2];  // 2^-8 of their value.
#pragma unroll
      for (int r = 0; r < 2; ++r)
        scales[r] = __half22float2(bit_cast<__half2>(weights.scale_bytes(half, r) << 7));
#pragma unroll
      for (int block = 0; block < 2; ++block) {
        float4 part = {};
#pragma unroll
        for (int word = 2 * block; word < 2 * block + 2; ++word) {
          uint32_t w[2][4];
#pragma unroll
          for (int r = 0; r < 2; ++r) Unpack<__half>::strided(weights.word(half, r, word), w[r]);
          const uint4 b = pairs_[half][word];
          mma<__half>(part, {w[0][0], w[1][0], w[0][1], w[1][1]}, b.x, b.y);
          mma<__half>(part, {w[0][2], w[1][2], w[0][3], w[1][3]}, b.z, b.w);
        }
        const float even = block ? scales[0].y : scales[0].x, odd = block ? scales[1].y : scales[1].x;
        sums = {fmaf(part.x, even, sums.x), fmaf(part.y, even, sums.y), fmaf(part.z, odd, sums.z),
                fmaf(part.w, odd, sums.w)};
      }
    }
    // Each exchange halves what a lane keeps.
    auto fold = [lane](float low, float high, int bit) {
      return (lane & bit ? high : low) + __shfl_xor_sync(~0u, lane & bit ? low : high, bit);
    };
    return fmaf(fold(fold(sums.x, sums.z, 2), fold(sums.y, sums.w, 2), 1), unit_, sum);
  }

 private:
  // Eight values as float16, in the order of Unpack::strided. Returns what their sums must be multiplied by.
  static __device__ __forceinline__ float convert(uint4 values, uint32_t (&pairs)[4], bool& exact) {
    constexpr float kCodesAndScales = 0x1p22f / Unpack<X>::kUnit;
    if constexpr (std::is_same_v<X, __half>) {
      interleave(values, pairs);
      return kCodesAndScales;
    } else {
      static_assert(kCodesAndScales == 0x1p14f);
      const uint32_t words[4] = {values.x, values.y, values.z, values.w};
      float v[8], largest = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        v[i] = __uint_as_float(i % 2 ? words[i / 2] & 0xFFFF0000 : words[i / 2] << 16);
        largest = fmaxf(largest, fabsf(v[i]));
      }
      // The largest goes to [2^14, 2^15). All eight bits of a value then fit from 2^-17 up.
      const uint32_t exponent = min(max(__reduce_max_sync(~0u, __float_as_uint(largest)) >> 23, 14), 254);
      const float factor = __uint_as_float((268 - exponent) << 23);
#pragma unroll
      for (float value : v) exact &= value == 0 || fabsf(value * factor) >= 0x1p-17f;
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = round_pair(DType::kF16, v[i] * factor, v[i + 4] * factor);
      return __uint_as_float(exponent << 23);
    }
  }

  uint4 pairs_[2][4] = {};  // [half][word of codes]
  float unit_ = 0;
};

}  // namespace nvfp4
