// A lane's A operands for the wgmma kernel, from a chunk of weights in shared memory.
//
// There, each n has one line of codes, whose 16-byte vector i lies at 16 x (i ^ n % 8). The scales follow the
// codes. Lane g,t has n = 2g and 2g + 1 of its warp's 16. A chunk is taken in order, a batch of MMAs at a
// time: `read` loads the batch's bytes into registers, and `unpack` fills `a`. a[r][2b] and a[r][2b + 1] are
// the registers of n = 2g + r for the MMA of scale block `block` + b.
#pragma once

#include <type_traits>

#include "kernels/common/unpack.cuh"
#include "kernels/ptx/sm80.cuh"
#include "kernels/wgmma_sm90/schedule.cuh"

namespace nvfp4::wgmma {

// out[i] = codes (i, i + 8) of a scale block. See Unpack::strided.
template <class T>
__device__ __forceinline__ void unpack_block(uint2 words, uint32_t (&out)[8]) {
  if constexpr (std::is_same_v<T, __half>) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t codes[4];
      Unpack<T>::strided(permute_bytes(words.x, words.y, half ? 0x7632 : 0x5410), codes);
#pragma unroll
      for (int i = 0; i < 4; ++i) out[4 * half + i] = codes[i];
    }
  } else {
#pragma unroll
    for (int byte = 0; byte < 4; ++byte) {
      const uint32_t with_signs = permute_bytes(words.x, words.y, 0xC480 + byte * 0x1111);
      out[2 * byte] = (with_signs & 0x000F000F) * 0x1040 & Unpack<T>::kCodeBits;
      out[2 * byte + 1] = with_signs << 2 & Unpack<T>::kCodeBits;
    }
  }
}

// For reordered x. Of every four scale blocks, the lane has the whole of block t.
template <class T, class Traits>
class ReorderedReader {
 public:
  __device__ ReorderedReader(uint32_t n, uint32_t t)
      : line_(opaque(n * kLineBytes + (t * 8 ^ n % 8 * 16))),
        scale_line_(opaque(Traits::kCodeBytes + n * kChunkScaleBytes)),
        selector_(opaque(0xC480 + t * 0x1111)) {}

  __device__ __forceinline__ void read(uint32_t chunk, int block) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (block % 8 == 0) bytes_[r] = shared_at<uint2>(chunk + scale_line_ + r * kChunkScaleBytes + block);
      words_[r] = shared_at<uint2>(chunk + r * kLineBytes + (line_ ^ (block / 2 ^ r) * 16));
    }
  }

  __device__ __forceinline__ void unpack(int block, uint32_t (&a)[2][8]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (block % 8 == 0) scales_[r] = Unpack<T>::scales(permute_bytes(bytes_[r].x, bytes_[r].y, selector_));
      uint32_t codes[8];
      unpack_block<T>(words_[r], codes);
#pragma unroll
      for (int i = 0; i < 8; ++i) a[r][i] = times_scale(codes[i], scales_[r], block / 4 % 2);
    }
  }

 private:
  const uint32_t line_, scale_line_;
  const uint32_t selector_;    // Byte t of two words, each followed by its sign, which is zero.
  uint2 words_[2], bytes_[2];  // Of codes and of scales, for each n.
  typename Unpack<T>::Pair scales_[2];
};

// For x in its own order. The lane has byte t of every word of codes, and so needs every scale. It unpacks
// four of the chunk's 16, and gets the others from its neighbours.
template <class T, class Traits>
class InOrderReader {
  using Pair = typename Unpack<T>::Pair;

 public:
  __device__ InOrderReader(uint32_t n, uint32_t t)
      : line_(opaque(n * kLineBytes + n % 8 * 16)),
        scale_word_(opaque(Traits::kCodeBytes + n * kChunkScaleBytes + t * 4)),
        selector_(opaque(Unpack<T>::selector(t))) {}

  __device__ __forceinline__ void read(uint32_t chunk, int block) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (block == 0) bytes_[r] = shared_at<uint32_t>(chunk + scale_word_ + r * kChunkScaleBytes);
#pragma unroll
      for (int b = 0; b < Traits::kBatch; b += 2) {
        words_[r][b / 2] = shared_at<uint4>(chunk + r * kLineBytes + (line_ ^ ((block + b) / 2 ^ r) * 16));
      }
    }
  }

  __device__ __forceinline__ void unpack(int block, uint32_t (&a)[2][2 * Traits::kBatch]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (block == 0) {
        own_[r][0] = bit_cast<uint32_t>(Unpack<T>::scales(bytes_[r] & 0x00FF00FF));
        own_[r][1] = bit_cast<uint32_t>(Unpack<T>::scales(permute_bytes(bytes_[r], 0, 0x4341)));
      }
      if (block % 4 == 0) {
#pragma unroll
        for (int i = 0; i < 2; ++i)
          scales_[r][i] = bit_cast<Pair>(__shfl_sync(~0u, own_[r][i], block / 4, 4));
      }
#pragma unroll
      for (int b = 0; b < Traits::kBatch; b += 2) {
        uint32_t codes[4];
        Unpack<T>::adjacent(words_[r][b / 2], selector_, codes);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          a[r][2 * b + i] = times_scale(codes[i], scales_[r][i / 2], (block + b) / 2 % 2);
      }
    }
  }

 private:
  const uint32_t line_, scale_word_, selector_;
  uint4 words_[2][Traits::kBatch / 2];
  uint32_t bytes_[2], own_[2][2];
  Pair scales_[2][2];  // [n][blocks 0 and 2, or 1 and 3, of four]
};

template <class T, class Traits>
using WeightReader =
    std::conditional_t<Traits::kReordersX, ReorderedReader<T, Traits>, InOrderReader<T, Traits>>;

}  // namespace nvfp4::wgmma
