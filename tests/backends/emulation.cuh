// Lets CUTLASS's SM120 kernel run on Hopper, for tests. Included ahead of the production source, it replaces
// the two things that Hopper lacks, the block-scaled mma.sync and TMA's 4-bit type, and nothing else.
#pragma once

#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#error "the SM120 emulation is for sm_90a only"
#endif

// clang-format off
#include <cutlass/cutlass.h>
#include <cute/tensor.hpp>
#include <cute/arch/mma_sm120.hpp>
#include <cute/atom/copy_traits_sm90_tma.hpp>
// clang-format on

namespace nvfp4::sm120_emulation {

// Twice the values of four E2M1 codes, as signed bytes.
__device__ __forceinline__ int doubled(uint32_t codes) {
  const uint32_t magnitudes = codes & 0x7777u;
  const uint32_t positive = __byte_perm(0x03020100u, 0x0C080604u, magnitudes);
  const uint32_t negative = __byte_perm(0xFDFEFF00u, 0xF4F8FAFCu, magnitudes);
  return __byte_perm(positive, negative, 0x3210u | (codes & 0x8888u) >> 1);
}

// The dot product of two runs of eight codes.
__device__ __forceinline__ float dot(uint32_t a, uint32_t b) {
  return 0.25f * __dp4a(doubled(a), doubled(b), __dp4a(doubled(a >> 16), doubled(b >> 16), 0));
}

// The UE4M3 value in the low byte.
__device__ __forceinline__ float scale(uint32_t byte) {
  const uint32_t exponent = byte >> 3 & 15, mantissa = byte & 7;
  if (exponent == 15 && mantissa == 7) return __int_as_float(0x7FC00000);
  return exponent ? __int_as_float((exponent + 120) << 23 | mantissa << 20) : mantissa * 0x1p-9f;
}

// mma.sync.m16n8k64.kind::mxf4nvf4.block_scale.scale_vec::4X, from PTX's fragment layouts. Lane 4g + t holds:
//
//   register     row or column                      k
//   a.x, a.y     rows g, g + 8                      8t .. 8t + 7
//   a.z, a.w     rows g, g + 8                      32 + 8t .. 32 + 8t + 7
//   b.x, b.y     column g                           8t .., 32 + 8t ..
//   a_scales     row g at t = 0, g + 8 at t = 1     byte j covers 16j .. 16j + 15
//   b_scales     column g at t = 0                  the same
//   c            rows g (x, y) and g + 8 (z, w), columns 2t and 2t + 1
__device__ __forceinline__ float4 mma(uint4 a, uint2 b, float4 c, uint32_t a_scales, uint32_t b_scales) {
  auto from = [](uint32_t value, int lane) { return __shfl_sync(~0u, value, lane); };
  const int lane = threadIdx.x % 32;
  const int rows = lane / 4 * 4, left = lane % 4 * 8, right = left + 4;  // first lanes of the owning quads
  const uint32_t top_scales = from(a_scales, rows), bottom_scales = from(a_scales, rows + 1);
  const uint32_t left_scales = from(b_scales, left), right_scales = from(b_scales, right);
#pragma unroll 1
  for (int run = 0; run < 8; ++run) {
    const int t = run % 4, shift = run / 2 * 8;
    const uint32_t a0 = from(run < 4 ? a.x : a.z, rows + t), a1 = from(run < 4 ? a.y : a.w, rows + t);
    const uint32_t b0 = from(run < 4 ? b.x : b.y, left + t), b1 = from(run < 4 ? b.x : b.y, right + t);
    const float sa0 = scale(top_scales >> shift), sa1 = scale(bottom_scales >> shift);
    const float sb0 = scale(left_scales >> shift), sb1 = scale(right_scales >> shift);
    c.x += dot(a0, b0) * (sa0 * sb0);
    c.y += dot(a0, b1) * (sa0 * sb1);
    c.z += dot(a1, b0) * (sa1 * sb0);
    c.w += dot(a1, b1) * (sa1 * sb1);
  }
  return c;
}

}  // namespace nvfp4::sm120_emulation

template <>
CUTE_HOST_DEVICE void cute::SM120::BLOCKSCALED::SM120_16x8x64_TN_VS<
    cute::float_e2m1_t, cute::float_e2m1_t, float, cute::float_ue4m3_t,
    16>::fma(float& d0, float& d1, float& d2, float& d3, const uint32_t& a0, const uint32_t& a1,
             const uint32_t& a2, const uint32_t& a3, const uint32_t& b0, const uint32_t& b1, const float& c0,
             const float& c1, const float& c2, const float& c3, const uint32_t& sfa, const uint32_t& sfb) {
#ifdef __CUDA_ARCH__
  const float4 d = nvfp4::sm120_emulation::mma({a0, a1, a2, a3}, {b0, b1}, {c0, c1, c2, c3}, sfa, sfb);
  d0 = d.x, d1 = d.y, d2 = d.z, d3 = d.w;
#endif
}

namespace cute {

// Moves E2M1 tiles as bytes. This overload is more specialized than CuTe's, and CuTe itself halves the
// extent, the box and the coordinate along k.
template <class Engine, class GlobalLayout, class SharedLayout, class Tiler,
          enable_if_t<is_same_v<remove_cv_t<typename Engine::value_type>, float_e2m1_t>, int> = 0>
CUTE_HOST_RTC auto make_tma_copy(const SM90_TMA_LOAD& op, const Tensor<Engine, GlobalLayout>& global,
                                 const SharedLayout& shared, const Tiler& tiler, const _1& cluster_size) {
  return detail::make_tma_copy_tiled<uint8_t>(op, global, shared, make_layout(cluster_size),
                                              make_identity_layout(shape(global)).compose(tiler));
}

}  // namespace cute
