// The warpgroup MMA: acc[64 x N] += a[64 x 16] * b[16 x N], with `a` in registers and `b` in shared memory.
// In E4M3, K is 32.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

namespace nvfp4 {

// Describes rows of 128 bytes along K, as TMA's 128-byte swizzle leaves them: eight rows every 1,024 bytes.
constexpr uint64_t kSwizzledLayout = uint64_t{1} << 16 | uint64_t{1024 / 16} << 32 | uint64_t{1} << 62;

// The descriptor of the operand at `address`. Adding n / 16 moves it on by n bytes.
__device__ __forceinline__ uint64_t matrix_descriptor(uint32_t address, uint64_t layout) {
  return layout + (address & 0x3FFFF) / 16;
}

// Writes four B fragments where the MMA reads them. Lane 8i + g gives the address of row g of
// fragment i.
__device__ __forceinline__ void store_fragments(uint32_t to, const uint32_t (&v)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(v[0]),
               "r"(v[1]), "r"(v[2]), "r"(v[3])
               : "memory");
}

// Load and store four 8 x 8 matrices of 16-bit values, transposed. Lane 8i + r addresses row r of matrix i.
__device__ __forceinline__ void load_transposed_matrices(uint32_t from, uint32_t (&v)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
               : "r"(from)
               : "memory");
}
__device__ __forceinline__ void store_transposed_matrices(uint32_t to, const uint32_t (&v)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(v[0]),
               "r"(v[1]), "r"(v[2]), "r"(v[3])
               : "memory");
}

// Lets the MMA, and TMA, see what this thread wrote to shared memory, after the next barrier.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A warpgroup gives up registers, or waits for those that another gave up.
template <int kCount>
__device__ __forceinline__ void decrease_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void increase_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Must come between writing registers and the MMAs that read them.
__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most kPending of this warp's latest commits are unfinished.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of the accumulators in among the MMAs, where ptxas would then
// serialize them.
template <int kCount>
__device__ __forceinline__ void fence_accumulators(float (&acc)[kCount]) {
#pragma unroll
  for (float& value : acc) asm volatile("" : "+f"(value)::"memory");
}

// Inline PTX has to spell out each register.
#define NVFP4_ACC_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NVFP4_ACC_16 NVFP4_ACC_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NVFP4_ACC_24 NVFP4_ACC_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NVFP4_ACC_32 NVFP4_ACC_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NVFP4_ACC_40 NVFP4_ACC_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NVFP4_ACC_48 NVFP4_ACC_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NVFP4_ACC_56 NVFP4_ACC_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NVFP4_ACC_64 NVFP4_ACC_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NVFP4_ACC_72 NVFP4_ACC_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define NVFP4_ACC_80 NVFP4_ACC_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define NVFP4_ACC_88 NVFP4_ACC_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define NVFP4_ACC_96 NVFP4_ACC_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define NVFP4_ACC_104 NVFP4_ACC_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define NVFP4_ACC_112 NVFP4_ACC_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define NVFP4_ACC_120 NVFP4_ACC_112 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define NVFP4_ACC_128 NVFP4_ACC_120 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define NVFP4_EIGHT(i)                                                                                    \
  "+f"(acc[i]), "+f"(acc[i + 1]), "+f"(acc[i + 2]), "+f"(acc[i + 3]), "+f"(acc[i + 4]), "+f"(acc[i + 5]), \
      "+f"(acc[i + 6]), "+f"(acc[i + 7])
#define NVFP4_OPERANDS_8 NVFP4_EIGHT(0)
#define NVFP4_OPERANDS_16 NVFP4_OPERANDS_8, NVFP4_EIGHT(8)
#define NVFP4_OPERANDS_24 NVFP4_OPERANDS_16, NVFP4_EIGHT(16)
#define NVFP4_OPERANDS_32 NVFP4_OPERANDS_24, NVFP4_EIGHT(24)
#define NVFP4_OPERANDS_40 NVFP4_OPERANDS_32, NVFP4_EIGHT(32)
#define NVFP4_OPERANDS_48 NVFP4_OPERANDS_40, NVFP4_EIGHT(40)
#define NVFP4_OPERANDS_56 NVFP4_OPERANDS_48, NVFP4_EIGHT(48)
#define NVFP4_OPERANDS_64 NVFP4_OPERANDS_56, NVFP4_EIGHT(56)
#define NVFP4_OPERANDS_72 NVFP4_OPERANDS_64, NVFP4_EIGHT(64)
#define NVFP4_OPERANDS_80 NVFP4_OPERANDS_72, NVFP4_EIGHT(72)
#define NVFP4_OPERANDS_88 NVFP4_OPERANDS_80, NVFP4_EIGHT(80)
#define NVFP4_OPERANDS_96 NVFP4_OPERANDS_88, NVFP4_EIGHT(88)
#define NVFP4_OPERANDS_104 NVFP4_OPERANDS_96, NVFP4_EIGHT(96)
#define NVFP4_OPERANDS_112 NVFP4_OPERANDS_104, NVFP4_EIGHT(104)
#define NVFP4_OPERANDS_120 NVFP4_OPERANDS_112, NVFP4_EIGHT(112)
#define NVFP4_OPERANDS_128 NVFP4_OPERANDS_120, NVFP4_EIGHT(120)

#define NVFP4_WGMMA(K_AND_TYPES, N, COUNT, INPUTS)                                                        \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N K_AND_TYPES " {" NVFP4_ACC_##COUNT "}, " INPUTS ";" \
               : NVFP4_OPERANDS_##COUNT                                                                   \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b))

#define NVFP4_DEFINE_WGMMA(N, COUNT, INPUTS)                                              \
  template <class T>                                                                      \
  __device__ __forceinline__ void wgmma_async(float (&acc)[COUNT], uint4 a, uint64_t b) { \
    if constexpr (std::is_same_v<T, __nv_fp8_e4m3>) {                                     \
      NVFP4_WGMMA("k32.f32.e4m3.e4m3", N, COUNT, INPUTS ", 1, 1, 1");                     \
    } else if constexpr (std::is_same_v<T, __half>) {                                     \
      NVFP4_WGMMA("k16.f32.f16.f16", N, COUNT, INPUTS ", 1, 1, 1, 0");                    \
    } else {                                                                              \
      NVFP4_WGMMA("k16.f32.bf16.bf16", N, COUNT, INPUTS ", 1, 1, 1, 0");                  \
    }                                                                                     \
  }

NVFP4_DEFINE_WGMMA(16, 8, "{%8, %9, %10, %11}, %12")
NVFP4_DEFINE_WGMMA(32, 16, "{%16, %17, %18, %19}, %20")
NVFP4_DEFINE_WGMMA(48, 24, "{%24, %25, %26, %27}, %28")
NVFP4_DEFINE_WGMMA(64, 32, "{%32, %33, %34, %35}, %36")
NVFP4_DEFINE_WGMMA(80, 40, "{%40, %41, %42, %43}, %44")
NVFP4_DEFINE_WGMMA(96, 48, "{%48, %49, %50, %51}, %52")
NVFP4_DEFINE_WGMMA(112, 56, "{%56, %57, %58, %59}, %60")
NVFP4_DEFINE_WGMMA(128, 64, "{%64, %65, %66, %67}, %68")
NVFP4_DEFINE_WGMMA(144, 72, "{%72, %73, %74, %75}, %76")
NVFP4_DEFINE_WGMMA(160, 80, "{%80, %81, %82, %83}, %84")
NVFP4_DEFINE_WGMMA(192, 96, "{%96, %97, %98, %99}, %100")
NVFP4_DEFINE_WGMMA(224, 112, "{%112, %113, %114, %115}, %116")
NVFP4_DEFINE_WGMMA(256, 128, "{%128, %129, %130, %131}, %132")

}  // namespace nvfp4
