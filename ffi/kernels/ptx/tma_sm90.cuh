// Tile copies by the tensor memory accelerator. What lies outside an array arrives as zeros.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

namespace nvfp4 {

// A three-dimensional array of bytes, and the boxes that it is read in. The innermost dimension comes first.
struct TensorLayout {
  const void* base;
  cuuint64_t extents[3];
  cuuint64_t strides[2];  // Of the outer dimensions. They are multiples of 16.
  cuuint32_t box[3];      // Boxes 64 or 128 bytes wide are swizzled.
};

inline cudaError_t make_tensor_map(const TensorLayout& layout, CUtensorMap* map) {
  // Found at run time, so that the module loads where there is no driver.
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  if (!encode) return cudaErrorSymbolNotFound;
  const cuuint32_t steps[] = {1, 1, 1};
  const auto swizzle = layout.box[0] == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                       : layout.box[0] == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                             : CU_TENSOR_MAP_SWIZZLE_NONE;
  const CUresult result =
      encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, const_cast<void*>(layout.base), layout.extents,
             layout.strides, layout.box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
             CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Copies the box that starts at (byte, row, outer), and counts its bytes on `barrier`.
__device__ __forceinline__ void tma_load(uint32_t to, const CUtensorMap& map, int byte, int row, int outer,
                                         uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], "
      "[%5];" ::"r"(to),
      "l"(&map), "r"(byte), "r"(row), "r"(outer), "r"(barrier)
      : "memory");
}

// Starts copying shared memory to the box that starts at (byte, row, outer), less what lies outside the
// array.
__device__ __forceinline__ void tma_store(const CUtensorMap& map, int byte, int row, int outer,
                                          uint32_t from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
               "r"(byte), "r"(row), "r"(outer), "r"(from)
               : "memory");
}

// Waits until this thread's tma_store calls have read their shared memory.
__device__ __forceinline__ void wait_tma_stores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Makes the barrier's current phase also wait for this thread's earlier copy_async calls.
__device__ __forceinline__ void barrier_await_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

}  // namespace nvfp4
