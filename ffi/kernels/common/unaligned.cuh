// Loads and stores at addresses that may miss their type's alignment.
//
// A kernel takes a template flag that says whether its operands are aligned, so that its usual form pays
// nothing for these.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/common/portable.h"

namespace nvfp4 {

// The unsigned integer of T's size.
template <class T>
using Bits =
    std::conditional_t<sizeof(T) == 2, uint16_t, std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;

// Loads a T of 2, 4 or 8 bytes that no kernel is writing. Unless kAligned, it goes byte by byte.
template <class T, bool kAligned>
__device__ __forceinline__ T load_global(const void* address) {
  if constexpr (kAligned) {
    return __ldg(static_cast<const T*>(address));
  } else {
    Bits<T> bits = 0;
#pragma unroll
    for (int i = 0; i < sizeof(T); ++i)
      bits |= Bits<T>{__ldg(static_cast<const uint8_t*>(address) + i)} << 8 * i;
    return bit_cast<T>(bits);
  }
}

template <bool kAligned, class T>
__device__ __forceinline__ void store_global(void* address, T value) {
  if constexpr (kAligned) {
    *static_cast<T*>(address) = value;
  } else {
#pragma unroll
    for (int i = 0; i < sizeof(T); ++i) static_cast<uint8_t*>(address)[i] = bit_cast<Bits<T>>(value) >> 8 * i;
  }
}

// The same with a test of the address, for a kernel that moves too little to need two forms.
template <class T>
__device__ __forceinline__ T load_anywhere(const T* address) {
  return is_aligned(address, sizeof(T)) ? load_global<T, true>(address) : load_global<T, false>(address);
}

template <class T>
__device__ __forceinline__ void store_anywhere(T* address, T value) {
  is_aligned(address, sizeof(T)) ? store_global<true>(address, value) : store_global<false>(address, value);
}

// Loads 16 bytes from any address, in one instruction where it allows that.
__device__ __forceinline__ uint4 load_16_bytes(const void* address) {
  if (is_aligned(address, 16)) return __ldg(static_cast<const uint4*>(address));
  uint4 words = {};
#pragma unroll 1  // Unrolled, the bytes in flight would take more registers than the mma kernel can spare.
  for (int i = 0; i < 16; i += 8) {
    const uint64_t next = load_global<uint64_t, false>(static_cast<const uint8_t*>(address) + i);
    words = {words.z, words.w, uint32_t(next), uint32_t(next >> 32)};
  }
  return words;
}

}  // namespace nvfp4
