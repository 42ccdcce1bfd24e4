// The operands of the mma kernel: how a warp fetches a chunk of x and of weights, and multiplies them.
//
// Lane g,t has weight rows 2g and 2g + 1, token g of each eight, and in each half of a chunk the columns from
// 32t to 32t + 31. Those are one 16-byte load of codes and two scale blocks.
#pragma once

#include <type_traits>

#include "kernels/epilogue.cuh"
#include "kernels/ptx_sm80.cuh"
#include "kernels/tiling.h"
#include "kernels/token_tiles.cuh"
#include "kernels/unpack.cuh"

namespace nvfp4 {

constexpr int kHalfK = kChunkK / 2, kLaneK = kHalfK / 4;

// A warp's chunk of x. It comes in whole lines to a buffer of the warp's own, a chunk ahead, and goes from
// there to registers as B fragments in the order of Unpack::strided. float32 becomes two bfloat16 terms.
template <class X, int kTokenTiles>
struct Activations {
  static constexpr bool kWide = std::is_same_v<X, float>;
  static constexpr int kTerms = kWide ? 2 : 1;
  using Operand = std::conditional_t<kWide, __nv_bfloat16, X>;

  static constexpr int kRowBytes = kChunkK * sizeof(X);
  static constexpr int kPieces = kLaneK * sizeof(X) / 16;  // Of 16 bytes, in a lane's run of columns.

  uint32_t pairs[2][4][kTokenTiles][kTerms][4];  // [half][word of codes][..][..][values i and i + 4]

  // Reorders the pieces of a run, so that the eight lanes that read together meet no bank twice.
  static __device__ uint32_t swizzle(uint32_t token, uint32_t t) {
    return (token % 2 * 4 + t) * kPieces / 8 * 16;
  }

  // Columns past K arrive as zeros. They meet whatever codes are in the registers, which are always finite.
  static __device__ __forceinline__ void request(uint32_t buffer, const MatmulProblem& problem,
                                                 TokenTile tokens, uint32_t column, uint32_t lane) {
    constexpr int kPieceK = 16 / sizeof(X);
    const uint32_t k = problem.k, own = column + lane * kPieceK;
    const X* from = static_cast<const X*>(problem.x) + (uint64_t{uint32_t(tokens.first)} * k + own);
    uint32_t to = buffer + (lane * 16 ^ swizzle(0, lane / kPieces % 4));
#pragma unroll(kTokenTiles > 1 ? 4 : 1)
    for (int token = 0; token < tokens.count; ++token, from += k, to = (to ^ swizzle(1, 0)) + kRowBytes) {
#pragma unroll
      for (int i = 0; i < kTerms; ++i)
        copy_async<16>(to + i * 512, from + i * 32 * kPieceK, own + i * 32 * kPieceK < k);
    }
    commit_copies();
  }

  // Lanes with no token read stale rows of the buffer. Their columns of the result are dropped.
  __device__ __forceinline__ void receive(uint32_t buffer, uint32_t buffer_tokens, uint32_t lane) {
    const uint32_t token = lane / 4 & buffer_tokens - 1;
    const uint32_t run = buffer + token * kRowBytes + lane % 4 * kPieces * 16 + swizzle(token, lane % 4);
    wait_copies<0>();
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
#pragma unroll
        for (int tile = 0; tile < kTokenTiles; ++tile) {
          auto piece = [&](int i) {
            return shared_at<uint4>((run ^ i * 16) + (16 * tile + half) * kRowBytes / 2);
          };
          auto& terms = pairs[half][word][tile];
          if constexpr (kWide) {
            split(piece(2 * word), piece(2 * word + 1), terms);
          } else {
            interleave(piece(word), terms[0]);
          }
        }
      }
    }
    __syncwarp();
  }

 private:
  // The high term is cut off, not rounded, so that it cannot overflow.
  static __device__ __forceinline__ void split(uint4 first, uint4 second, uint32_t (&terms)[kTerms][4]) {
    const uint32_t a[4] = {first.x, first.y, first.z, first.w},
                   b[4] = {second.x, second.y, second.z, second.w};
    auto remainder = [](uint32_t bits) { return __uint_as_float(bits) - __uint_as_float(bits & 0xFFFF0000); };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      terms[0][i] = pick_bytes(a[i], b[i], 0x7632);
      terms[kTerms - 1][i] = round_pair(DType::kBF16, remainder(a[i]), remainder(b[i]));
    }
  }
};

// A warp's chunk of a tile of weights, which goes from memory straight to registers.
struct Weights {
  uint4 codes[2][2] = {};  // [half][row]
  uint32_t scales[2][2] = {};

  // The pointers are to this lane's first column in row 0, and `columns` counts from there to the end of K.
  // Past that, the registers stay as they are. Rows past `last_row` read that row again.
  __device__ __forceinline__ void request(const uint8_t* code_column, const uint8_t* scale_column,
                                          int columns, uint32_t first_row, uint32_t last_row,
                                          uint32_t code_pitch, uint32_t scale_pitch) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const uint64_t row = min(first_row + r, last_row);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const bool inside = columns > half * kHalfK;
        load_once(codes[half][r], code_column + row * code_pitch + half * kHalfK / 2, inside);
        load_two_bytes(scales[half][r], scale_column + row * scale_pitch + half * kHalfK / 16, inside);
      }
    }
  }
};

template <class X, int kTokenTiles>
__device__ __forceinline__ void multiply(const Weights& weights, const Activations<X, kTokenTiles>& x,
                                         float4 (&sums)[kTokenTiles]) {
  using Chunk = Activations<X, kTokenTiles>;
  using T = typename Chunk::Operand;
  // An MMA that adds to the one before has to wait for it, so they take turns over several sums. With one
  // MMA to each unpacking, the wait is over anyway.
  constexpr int kChains = kTokenTiles * Chunk::kTerms == 1 ? 1 : 4 / kTokenTiles;
  float4 chains[kTokenTiles][kChains] = {};
#pragma unroll
  for (int tile = 0; tile < kTokenTiles; ++tile) chains[tile][0] = sums[tile];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    typename Unpack<T>::Pair scales[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) scales[r] = Unpack<T>::scales(pick_bytes(weights.scales[half][r], 0, 0x4140));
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
        for (int tile = 0; tile < kTokenTiles; ++tile) {
#pragma unroll
          for (int term = 0; term < Chunk::kTerms; ++term) {
            const auto& b = x.pairs[half][word][tile][term];
            float4& to = chains[tile][(i / 2 * Chunk::kTerms + term) % kChains];
            mma<T>(to, {w[0][i], w[1][i], w[0][i + 1], w[1][i + 1]}, b[i], b[i + 1]);
          }
        }
      }
    }
  }
#pragma unroll
  for (int tile = 0; tile < kTokenTiles; ++tile) {
    sums[tile] = chains[tile][0];
#pragma unroll
    for (int i = 1; i < kChains; ++i) sums[tile] = sums[tile] + chains[tile][i];
  }
}

}  // namespace nvfp4
