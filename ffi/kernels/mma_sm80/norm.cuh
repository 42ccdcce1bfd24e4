// The RMS norm in the mma kernel. A warp sums the squares of its chunk of x and multiplies the chunk by the
// gain. 1/rms is one number a row, and waits for the epilogue.
//
// bfloat16 and float32 have the range for that. In float16, each row of a chunk is also scaled by a power of
// two, which is taken out of the accumulators again.
#pragma once

#include "kernels/common/elements.cuh"
#include "kernels/common/unpack.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/mma_sm80/schedule.cuh"

namespace nvfp4::mma {

// Copies 16 bytes to shared memory, asynchronously if kAligned, or writes zeros there unless `inside`.
template <bool kAligned>
__device__ __forceinline__ void copy_vector(uint32_t to, const void* from, bool inside) {
  if constexpr (kAligned) {
    copy_async<16>(to, from, inside);
  } else {
    shared_at<uint4>(to) = inside ? load_16_bytes(from) : uint4{};
  }
}

constexpr int kPlaneBytes = MmaTiling::kGainBytes / 2;

// Reads 8 values of a gain, and adds the offset. Of float32, two planes have four each.
__device__ __forceinline__ void read_gain(uint32_t slot, DType type, float offset, float (&gain)[8]) {
  if (type == DType::kF32) {
    const float4 planes[2] = {shared_at<float4>(slot), shared_at<float4>(slot + kPlaneBytes)};
    memcpy(gain, planes, sizeof gain);
  } else if (type == DType::kF16) {
    elements::load_aligned(&shared_at<__half>(slot), gain);
  } else {
    elements::load_aligned(&shared_at<__nv_bfloat16>(slot), gain);
  }
#pragma unroll
  for (float& value : gain) value += offset;
}

// The sums of squares lie in shared memory as float2 [pair of m][warp along K], and then, for split-K, as
// [pair of m][block].
template <class C>
class Norm {
  using X = typename C::X;
  static constexpr bool kFloat16 = std::is_same_v<X, __half>;

 public:
  using Vectors = uint4[8][C::kFragments][1];  // A lane's part of a chunk, in runs of 8 k.

  __device__ Norm(const Parameters& p, uint32_t shared) : p_(p), shared_(shared) {
#pragma unroll
    for (float2& unit : units_) unit = {1, 1};
  }

  // Copies the gain of the chunk at `first_k`, 8 values a lane. Of float32, each plane gets four.
  __device__ __forceinline__ void copy_gain(uint32_t first_k) const {
    if (!C::kFused || !p_.gain.data) return;
    const uint32_t k = first_k + threadIdx.x * 8, planes = size_of(p_.gain.type) / 2;
    const char* const from = static_cast<const char*>(p_.gain.data) + uint64_t{k} * planes * 2;
    copy_vector<C::kAligned>(gain_slot(threadIdx.x), from, k < p_.k);
    if (planes > 1) copy_vector<C::kAligned>(gain_slot(threadIdx.x) + kPlaneBytes, from + 16, k < p_.k);
  }

  // Starts a pass.
  __device__ __forceinline__ void clear() const {
    if (p_.has<C>(kNorm) && threadIdx.z == 0 && threadIdx.x < p_.tile_m) square_sum(threadIdx.x) = 0;
  }

  // For bfloat16, in registers. Any other gain than a bfloat16 one becomes two terms.
  __device__ __forceinline__ void apply(Vectors& x) const {
    if (!p_.has<C>(kNorm)) return;
#pragma unroll
    for (int fragment = 0; fragment < C::kFragments; ++fragment) {
      float4 upper = {}, lower = {};  // The squares are on the diagonal of x * x^T.
#pragma unroll
      for (const auto& run : x) {
        const uint4 v = run[fragment][0];
        mma_sync<X>(upper, v, v.x, v.z);
        mma_sync<X>(lower, v, v.y, v.w);
      }
      const uint32_t g = threadIdx.x / 4, m = 8 * fragment + g;
      if (threadIdx.z == 0 && threadIdx.x % 4 == g / 2 && m < p_.tile_m)
        square_sum(m) += g % 2 ? upper.y + lower.w : upper.x + lower.z;
    }
    if (!p_.gain.data) return;
    if (p_.gain.type == DType::kBF16 && !p_.has<C>(kNormOffset)) return times_gain<1>(x);
    float gain[8];
    read_own_gain(gain);
    elements::store_aligned(&shared_at<X>(gain_slot(threadIdx.x)), gain);
#pragma unroll
    for (float& value : gain) value -= float(X(value));
    elements::store_aligned(&shared_at<X>(gain_slot(threadIdx.x) + kPlaneBytes), gain);
    __syncwarp();
    times_gain<2>(x);
  }

  // For the other types, a row at a time in shared memory. address_of(m, i) is that of a row's i-th 16 bytes.
  template <class Address>
  __device__ __forceinline__ void apply_in_place(int rows, Address address_of) {
    if (!p_.has<C>(kNorm)) return;
    constexpr int kVectors = sizeof(X) / 2, kValues = 8 / kVectors;
    float gain[8] = {1, 1, 1, 1, 1, 1, 1, 1}, unit = 1;  // Lane m has the unit of row m.
    if (p_.gain.data) read_own_gain(gain);
#pragma unroll 1
    for (int m = 0; m < rows; ++m) {
      float x[kVectors][kValues], squares = 0, largest = 0;
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        elements::load_aligned(&shared_at<X>(address_of(m, threadIdx.x * kVectors + i)), x[i]);
#pragma unroll
        for (int j = 0; j < kValues; ++j) {
          squares = fmaf(x[i][j], x[i][j], squares);
          largest = fmaxf(largest, fabsf(x[i][j] *= gain[i * kValues + j]));
        }
      }
      if constexpr (kFloat16) {  // The largest comes to lie below 2^15.
        const int exponent = int(__reduce_max_sync(kAllLanes, __float_as_uint(largest)) >> 23) - 127;
        const float row_unit = __int_as_float(min(max(exponent - 14, -50), 50) + 127 << 23);
        if (threadIdx.x == m) unit = row_unit;
#pragma unroll
        for (float& value : x[0]) value *= inverse(row_unit);
      }
#pragma unroll
      for (int i = 0; i < kVectors; ++i)
        elements::store_aligned(&shared_at<X>(address_of(m, threadIdx.x * kVectors + i)), x[i]);
      squares = warp_sum(squares);
      if (threadIdx.z == 0 && threadIdx.x == m) square_sum(m) += squares;
    }
    if constexpr (kFloat16) {
#pragma unroll
      for (int i = 0; i < C::kFragments; ++i) {
        const int m = 8 * i + threadIdx.x % 4 * 2;
        units_[i] = {__shfl_sync(kAllLanes, unit, m), __shfl_sync(kAllLanes, unit, m + 1)};
      }
    }
    __syncwarp();
  }

  // Before and after a chunk's products are added to the accumulators.
  template <bool kAfter>
  __device__ __forceinline__ void rescale(float4 (&accumulators)[C::kFragments]) const {
    if constexpr (kFloat16 && C::kFused) {
#pragma unroll
      for (int i = 0; i < C::kFragments; ++i) {
        const float2 by = kAfter ? units_[i] : float2{inverse(units_[i].x), inverse(units_[i].y)};
        float4& a = accumulators[i];
        a = {a.x * by.x, a.y * by.y, a.z * by.x, a.w * by.y};
      }
    }
  }

 private:
  static __device__ float inverse(float power_of_two) {
    return __int_as_float(0x7F000000 - __float_as_int(power_of_two));
  }

  // The four vectors that a warp reads together lie in different banks.
  __device__ uint32_t gain_slot(uint32_t vector) const {
    const uint32_t warp = threadIdx.z * blockDim.y + threadIdx.y;
    return shared_ + p_.gains + warp * MmaTiling::kGainBytes + (vector ^ vector / 8 % 2) * 16;
  }

  __device__ float& square_sum(uint32_t m) const {
    return shared_at<float>(shared_ + p_.squares + (m / 2 * p_.k_warps + threadIdx.y) * 8 + m % 2 * 4);
  }

  __device__ __forceinline__ void read_own_gain(float (&gain)[8]) const {
    read_gain(gain_slot(threadIdx.x), p_.gain.type, p_.problem.fusion.norm_offset, gain);
  }

  // The gain has a bfloat16 term in each of kTerms planes.
  template <int kTerms>
  __device__ __forceinline__ void times_gain(Vectors& x) const {
    using Pairs = elements::Vector<__nv_bfloat162, 4>;
#pragma unroll
    for (int run = 0; run < 8; ++run) {
      const uint32_t slot = gain_slot(threadIdx.x % 4 * 4 + run % 4) + run / 4 * 256;
      const auto high = bit_cast<Pairs>(shared_at<uint4>(slot));
      const auto low = bit_cast<Pairs>(shared_at<uint4>(slot + (kTerms - 1) * kPlaneBytes));
#pragma unroll
      for (auto& vector : x[run]) {
        auto pairs = bit_cast<Pairs>(vector[0]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const __nv_bfloat162 pair = pairs.at[i];
          pairs.at[i] =
              kTerms == 1 ? __hmul2(pair, high.at[i]) : __hfma2(pair, high.at[i], __hmul2(pair, low.at[i]));
        }
        vector[0] = bit_cast<uint4>(pairs);
      }
    }
  }

  const Parameters& p_;
  const uint32_t shared_;
  float2 units_[C::kFragments];  // Of the chunk's products, for this lane's two m.
};

}  // namespace nvfp4::mma
