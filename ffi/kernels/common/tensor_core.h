// What the tilings of both tensor-core kernels rest on. It needs no CUDA.
#pragma once

#include "kernels/common/portable.h"

namespace nvfp4 {

// Weights are loaded in chunks of this much K: for each n, one 128-byte line of codes and 16 bytes of scales.
constexpr int kChunkK = 256;
constexpr int kChunkCodeBytes = kChunkK / 2;
constexpr int kChunkScaleBytes = kChunkK / 16;
constexpr int kChunkRowBytes = kChunkCodeBytes + kChunkScaleBytes;

constexpr int kMaxGroups = 1024;  // A block keeps two integers a group in shared memory.

// `groups` is 0 for a dense product.
constexpr int group_table_bytes(int groups) { return groups ? ceil_div(8 * (groups + 1), 16) * 16 : 0; }

// A tensor core sees float32 x as two bfloat16 terms: its high bits and the remainder.
constexpr int terms_of(DType x_type) { return x_type == DType::kF32 ? 2 : 1; }

}  // namespace nvfp4
