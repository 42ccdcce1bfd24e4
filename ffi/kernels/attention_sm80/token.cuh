// Normalizes and rotates one head of the new token. Neighbouring lanes take 8 features each.
#pragma once

#include "kernels/attention_sm80/attention.h"
#include "kernels/common/elements.cuh"

namespace nvfp4::attention {

template <bool kAligned>
__device__ __forceinline__ uint4 load_vector(const void* from) {
  return kAligned ? __ldg(static_cast<const uint4*>(from)) : load_16_bytes(from);
}

template <bool kAligned>
__device__ __forceinline__ void store_vector(void* to, uint4 words) {
  if constexpr (kAligned) {
    *static_cast<uint4*>(to) = words;
  } else {
    store_global<false>(to, uint64_t{words.y} << 32 | words.x);
    store_global<false>(static_cast<uint8_t*>(to) + 8, uint64_t{words.w} << 32 | words.z);
  }
}

// The constructor only issues loads, so that the cache's can follow them before anything waits.
template <class T, int kDim, bool kAligned>
class TokenHead {
 public:
  static constexpr int kLanes = kDim < 256 ? kDim / 8 : 32;

  __device__ TokenHead(const AttentionProblem& p, const AttentionInput& input, int sequence, int offset,
                       int rotary_dim)
      : p_(p), rotary_dim_(rotary_dim), normalized_(input.normalized), has_gain_(input.gain) {
    head_ = static_cast<const T*>(input.data) + sequence * input.stride + offset;
    gain_ = static_cast<const T*>(input.gain);
    angles_ = int64_t{sequence} * rotary_dim;
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      x_[i] = feature(i) < p.head_dim ? load_vector<kAligned>(head_ + feature(i)) : uint4{};
    if constexpr (kVectors == 1) factors_ = load_factors(feature(0));
  }

  // Writes the head to `to` unless that is null, with zeros from head_dim up to kDim. The whole warp must
  // call this.
  __device__ void finish(T* to) const {
    const float inverse_rms = p_.q.normalized || p_.k.normalized || p_.v.normalized ? head_inverse_rms() : 1;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const Factors factors = kVectors == 1 ? factors_ : load_factors(feature(i));
      Floats x = normalize(x_[i], factors.gain, inverse_rms);
      if (feature(i) < rotary_dim_) {
        const Floats partner = normalize(factors.partner, factors.partner_gain, inverse_rms);
        const auto cos = bit_cast<Floats>(factors.cos), sin = bit_cast<Floats>(factors.sin);
#pragma unroll
        for (int j = 0; j < 8; ++j) x.at[j] = x.at[j] * cos.at[j] + partner.at[j] * sin.at[j];
      }
      if (feature(i) >= p_.head_dim) x = {};
      if (to) elements::store_aligned(to + feature(i), x.at);
    }
  }

 private:
  static constexpr int kVectors = kDim / 8 / kLanes;
  using Floats = elements::Vector<float, 8>;

  // What 8 features meet. Their partners lie half the rotated features away.
  struct Factors {
    uint4 gain, partner, partner_gain;
    elements::Vector<uint4, 2> cos, sin;
  };

  static __device__ int feature(int vector) { return 8 * (vector * kLanes + threadIdx.x % kLanes); }

  static __device__ Floats widened(uint4 words) {
    Floats x;
    elements::load_aligned(reinterpret_cast<const T*>(&words), x.at);
    return x;
  }

  __device__ float head_inverse_rms() const {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
#pragma unroll
      for (float x : widened(x_[i]).at) squares += x * x;
    }
#pragma unroll
    for (int step = 1; step < kLanes; step *= 2) squares += __shfl_xor_sync(~0u, squares, step);
    return rsqrtf(__fdividef(squares, p_.head_dim) + p_.norm_epsilon);
  }

  __device__ Factors load_factors(int d) const {
    Factors factors = {};
    if (has_gain_ && d < p_.head_dim) factors.gain = load_vector<kAligned>(gain_ + d);
    if (d < rotary_dim_) {
      const int half = rotary_dim_ / 2, partner = d < half ? d + half : d - half;
      factors.partner = load_vector<kAligned>(head_ + partner);
      if (has_gain_) factors.partner_gain = load_vector<kAligned>(gain_ + partner);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        factors.cos.at[i] = load_vector<kAligned>(p_.cos + angles_ + d + 4 * i);
        factors.sin.at[i] = load_vector<kAligned>(p_.sin + angles_ + d + 4 * i);
      }
    }
    return factors;
  }

  // Rounds to T, as the norm does where it is a layer of its own.
  __device__ Floats normalize(uint4 words, uint4 gain_words, float inverse_rms) const {
    Floats x = widened(words);
    if (!normalized_) return x;
    const Floats gain = widened(gain_words);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float factor = has_gain_ ? inverse_rms * (gain.at[j] + p_.gain_offset) : inverse_rms;
      x.at[j] = static_cast<float>(static_cast<T>(x.at[j] * factor));
    }
    return x;
  }

  const AttentionProblem& p_;
  const int rotary_dim_;
  const bool normalized_, has_gain_;
  const T *head_, *gain_;
  int64_t angles_;
  uint4 x_[kVectors];
  Factors factors_;
};

}  // namespace nvfp4::attention
