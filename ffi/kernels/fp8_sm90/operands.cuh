// A lane's A operands for the FP8 kernel: code x block scale / 8, rounded to E4M3.
//
// Under one scale, the eight magnitudes of a code are eight bytes, which `prmt` indexes with four codes at a
// time. A table in shared memory has those bytes for every scale.
//
// In a chunk, each n has one line of codes, whose 16-byte vector i lies at 16 x (i ^ n % 8), and the scales
// follow the codes. Of every four scale blocks, lane g,t takes the whole of block t, for one n in each half
// of the tile. That is a step, of two MMAs. The quantizer has put x in the matching order.
#pragma once

#include <cuda_fp8.h>

#include "kernels/common/unpack.cuh"
#include "kernels/fp8_sm90/schedule.cuh"

namespace nvfp4::fp8 {

constexpr float kWeightUnit = 8;  // The largest code under the largest scale is then 336, within E4M3.

__device__ __forceinline__ uint32_t round_to_e4m3(float a, float b, float c, float d) {
  return __nv_cvt_float2_to_fp8x2({a, b}, __NV_SATFINITE, __NV_E4M3) |
         uint32_t{__nv_cvt_float2_to_fp8x2({c, d}, __NV_SATFINITE, __NV_E4M3)} << 16;
}

// A scale's line has 16 copies of its entry, so that any 16 lanes read different banks. 128 threads call
// this.
__device__ __forceinline__ void fill_table(uint32_t table, uint32_t byte) {
  const float s = __half2float(__ushort_as_half(byte << 7)) * (256 / kWeightUnit);
  const uint32_t low = round_to_e4m3(0, 0.5f * s, s, 1.5f * s),
                 high = round_to_e4m3(2 * s, 3 * s, 4 * s, 6 * s);
#pragma unroll
  for (int i = 0; i < 8; ++i)
    shared_at<uint4>(table + byte * 128 + (i + byte) % 8 * 16) = {low, high, low, high};
}

// Which of its warp's eight n the lanes with this g take. Four consecutive g then read different banks.
constexpr int n_of_quad(int g) { return g % 4 * 2 + g / 4; }

template <class Traits>
class WeightReader {
  static constexpr int kSteps = Traits::kBatch / 2;

 public:
  __device__ WeightReader(const Parameters& p, uint32_t table, uint32_t warp, uint32_t lane)
      : WeightReader(p, table + lane % 16 * 8, warp * 8 + n_of_quad(lane / 4), lane % 4, 0) {}

  // Loads the codes and magnitudes of the batch that starts at this step of the chunk.
  __device__ __forceinline__ void read(uint32_t chunk, int step) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (step % 2 == 0)
        scales_[h] = shared_at<uint2>(chunk + scale_line_ + h * Traits::kHalfN * kChunkScaleBytes + 4 * step);
#pragma unroll
      for (int s = 0; s < kSteps; ++s) {
        codes_[h][s] =
            shared_at<uint2>(chunk + h * Traits::kHalfN * kChunkCodeBytes + (line_ ^ (step + s) * 32));
        magnitudes_[h][s] =
            shared_at<uint2>(__dp4a((step + s) % 2 ? scales_[h].y : scales_[h].x, line_of_scale_, table_));
      }
    }
  }

  // The operand of each MMA of the batch that was read.
  __device__ __forceinline__ void unpack(uint4 (&a)[Traits::kBatch]) const {
#pragma unroll
    for (int i = 0; i < Traits::kBatch; ++i) {
      const uint2 first = codes_[0][i / 2], second = codes_[1][i / 2];
      decode(i % 2 ? first.y : first.x, magnitudes_[0][i / 2], a[i].x, a[i].z);
      decode(i % 2 ? second.y : second.x, magnitudes_[1][i / 2], a[i].y, a[i].w);
    }
  }

 private:
  __device__ WeightReader(const Parameters& p, uint32_t table, uint32_t n, uint32_t t, int)
      : p_(p),
        table_(opaque(table)),
        line_(opaque(n * kChunkCodeBytes + (t * 8 ^ n % 8 * 16))),
        scale_line_(opaque(Traits::kCodeBytes + n * kChunkScaleBytes)),
        line_of_scale_(opaque(128u << 8 * t)) {}

  // The odd codes' signs are at the top of the word's bytes, and the even codes' are there after a shift.
  // Both shifts are written as multiplications, which run on another pipe than `prmt`.
  __device__ __forceinline__ void decode(uint32_t word, uint2 magnitudes, uint32_t& low,
                                         uint32_t& high) const {
    const uint32_t indices = word & 0x77777777, even = word * p_.sixteen;
    const uint32_t upper = __dp2a_lo(indices, 0x0100u, 0u);
    low = permute_bytes(magnitudes.x, magnitudes.y, indices) | permute_bytes(even, word, 0x5140) & 0x80808080;
    high = permute_bytes(magnitudes.x, magnitudes.y, upper) | permute_bytes(even, word, 0x7362) & 0x80808080;
  }

  const Parameters& p_;
  const uint32_t table_, line_, scale_line_;
  const uint32_t line_of_scale_;  // Its dot product with four scale bytes is the offset of byte t's line.
  uint2 scales_[2], codes_[2][kSteps], magnitudes_[2][kSteps];
};

}  // namespace nvfp4::fp8
