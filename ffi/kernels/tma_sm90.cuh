// Tile copies by the tensor memory accelerator. What lies outside an array arrives as zeros.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

namespace nvfp4 {

// A dense [matrices, rows, row_bytes] array that is read in boxes of [1, box_rows, box_bytes].
struct Boxes {
  const void* base;
  int64_t matrices, rows, row_bytes;  // `row_bytes` is a multiple of 16.
  int box_rows, box_bytes;            // Boxes 128 bytes wide are swizzled.
};

inline cudaError_t make_tensor_map(const Boxes& boxes, CUtensorMap* map) {
  // Found at run time, so that the module loads where there is no driver.
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  if (!encode) return cudaErrorSymbolNotFound;
  const cuuint64_t extents[] = {cuuint64_t(boxes.row_bytes), cuuint64_t(boxes.rows),
                                cuuint64_t(boxes.matrices)};
  const cuuint64_t strides[] = {extents[0], extents[0] * extents[1]};
  const cuuint32_t box[] = {cuuint32_t(boxes.box_bytes), cuuint32_t(boxes.box_rows), 1}, steps[] = {1, 1, 1};
  const CUresult result =
      encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, const_cast<void*>(boxes.base), extents, strides, box,
             steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             boxes.box_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
             CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Copies the box that starts at (matrix, row, byte), and counts its bytes on `barrier`.
__device__ __forceinline__ void load_box(uint32_t to, const CUtensorMap& map, int matrix, int row, int byte,
                                         uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], "
      "[%5];" ::"r"(to),
      "l"(&map), "r"(byte), "r"(row), "r"(matrix), "r"(barrier)
      : "memory");
}

// The same, to that place and that barrier in both blocks of a cluster of two.
__device__ __forceinline__ void load_box_for_pair(uint32_t to, const CUtensorMap& map, int matrix, int row,
                                                  int byte, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(byte), "r"(row), "r"(matrix), "r"(barrier), "h"(uint16_t{0b11})
      : "memory");
}

// Makes the barrier's current phase also wait for this thread's earlier copy_async calls.
__device__ __forceinline__ void barrier_await_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

}  // namespace nvfp4
