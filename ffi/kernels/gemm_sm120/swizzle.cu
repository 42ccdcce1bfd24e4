// Copies block scales into the SM120 layout.
//
// A thread writes the 16 bytes that rows r, r + 32, r + 64 and r + 96 have in one tile. A thread block takes
// eight tiles side by side, with neighbouring lanes in neighbouring tiles, so that it both reads and writes
// whole 32-byte sectors.
#include "kernels/common/launch.cuh"
#include "kernels/common/unaligned.cuh"
#include "kernels/gemm_sm120/swizzle.h"

namespace nvfp4::sm120 {
namespace {

constexpr int kTilesPerBlock = 8;

// The four scales from `first` on, as one word, with zeros past the end of the row.
__device__ uint32_t load_four(const uint8_t* row, int first, int blocks) {
  if (blocks % kTileBlocks == 0 && is_aligned(row, 4)) return *reinterpret_cast<const uint32_t*>(row + first);
  uint32_t word = 0;
  for (int i = 0; i < kTileBlocks && first + i < blocks; ++i) word |= uint32_t{row[first + i]} << 8 * i;
  return word;
}

__global__ void swizzle_kernel(const uint8_t* __restrict__ scales, int rows, int blocks, int strips,
                               uint8_t* __restrict__ swizzled) {
  const int first_row = blockIdx.x / strips * kTileRows + threadIdx.y;
  const int first_block = (blockIdx.x % strips * kTilesPerBlock + threadIdx.x) * kTileBlocks;
  if (first_block >= blocks) return;
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = first_row + 32 * i;
    words[i] = row < rows ? load_four(scales + int64_t{row} * blocks, first_block, blocks) : 0;
  }
  uint8_t* const destination = swizzled + swizzled_offset(first_row, first_block, blocks);
  if (is_aligned(swizzled, 16)) {
    *reinterpret_cast<uint4*>(destination) = {words[0], words[1], words[2], words[3]};
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) store_global</*kAligned=*/false>(destination + 4 * i, words[i]);
  }
}

}  // namespace

cudaError_t load_swizzle() { return load_listed_kernels(); }

cudaError_t launch_swizzle(const uint8_t* scales, int rows, int blocks, uint8_t* swizzled,
                           cudaStream_t stream) {
  const int strips = ceil_div(padded_blocks(blocks) / kTileBlocks, kTilesPerBlock);
  return launch_1d(preloaded<swizzle_kernel>(), padded_rows(rows) / kTileRows * strips,
                   dim3(kTilesPerBlock, 32), stream, scales, rows, blocks, strips, swizzled);
}

}  // namespace nvfp4::sm120
