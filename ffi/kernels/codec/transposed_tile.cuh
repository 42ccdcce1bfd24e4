// How the codec kernels cut a dense [batch, k, n] array, whose packed form is [batch, n, k].
//
// A thread block owns 128 k x 64 columns. It transposes the tile in shared memory while the tile is packed,
// and so a quarter of the size. Each thread has two views of it:
//
//   view     a thread owns                          a warp touches at once
//   dense    one scale block of 2 adjacent columns  64 consecutive values, in each of 16 rows
//   packed   one scale block of 2 columns 32 apart  64 consecutive bytes of codes, in each of 4 rows
#pragma once

#include "kernels/codec/block.h"
#include "kernels/common/elements.cuh"

namespace nvfp4::elements {

struct TransposedTile {
  static constexpr int kThreads = 256;
  static constexpr int kColumns = 64;
  static constexpr int kBlocks = kThreads / 32;

  // One entry a scale block. The padding spreads a warp's columns over the banks.
  template <typename T>
  using Shared = T[kColumns][kBlocks + 1];

  struct Grid {
    Grid(int64_t n, int64_t k)
        : across(ceil_div(n, kColumns)), down(ceil_div(codec::block_count(k), kBlocks)) {}
    int64_t size(int64_t batch) const { return batch * down.divisor() * across.divisor(); }
    FastDivider across, down;
  };

  // A scale block, counted from the tile's corner.
  struct Position {
    int column, block;
  };

  // Neighbouring thread blocks take neighbouring dense memory.
  __device__ TransposedTile(const Grid& grid, int64_t n, int k) {
    const uint32_t strip = grid.across.quotient(blockIdx.x), matrix = grid.down.quotient(strip);
    const int64_t first_column = int64_t{blockIdx.x - strip * grid.across.divisor()} * kColumns;
    first_block = (strip - matrix * grid.down.divisor()) * kBlocks;
    first_row = matrix * n + first_column;
    first_value = (int64_t{matrix} * k + first_block * codec::kBlockSize) * n + first_column;
    columns = min(n - first_column, int64_t{kColumns});
    values = k - first_block * codec::kBlockSize;
  }

  // The first of this thread's two columns.
  __device__ static Position dense_position() { return {int(threadIdx.x % 32 * 2), int(threadIdx.x / 32)}; }
  __device__ static Position packed_position(int pass) {
    return {int(pass * kColumns / 2 + threadIdx.x / kBlocks), int(threadIdx.x % kBlocks)};
  }

  // How many of the matrix's values lie from the start of this block on.
  __device__ int available(Position position) const { return values - position.block * codec::kBlockSize; }
  __device__ bool holds(Position position) const {
    return position.column < columns && available(position) > 0;
  }
  __device__ int64_t dense_offset(Position position, int64_t n) const {
    return first_value + position.block * codec::kBlockSize * n + position.column;
  }

  int64_t first_row;    // In the packed arrays, counted through the batch.
  int64_t first_value;  // In the dense array.
  int first_block;
  int columns, values;  // What the matrix has from the tile's corner on, across (at most kColumns) and down.
};

}  // namespace nvfp4::elements
