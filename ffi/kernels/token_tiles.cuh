// Cuts the rows of x into tiles that each meet one weight matrix. Both tensor-core kernels schedule from it,
// so that a dense product is a grouped one with a single group.
#pragma once

#include <cstdint>

#include "kernels/problem.h"
#include "kernels/tiling.h"

namespace nvfp4 {

struct TokenTile {
  int group;
  int first;  // Row of x.
  int count;
};

// Every block sums the group sizes for itself, so they stay on the device and need no launch of their own.
// An empty group has no tile, and its weights are never touched.
class TokenTiles {
 public:
  // The whole grid calls this. With groups, it also zeroes the rows of y that belong to none.
  __device__ TokenTiles(const MatmulProblem& problem, bool grouped, int tile, int* table)
      : rows_before_(table), tiles_before_(table + problem.groups + 1), groups_(grouped ? problem.groups : 0), m_(problem.m), tile_(tile) {
    if (!grouped) return;
    for (int g = threadIdx.x; g < groups_; g += blockDim.x) rows_before_[g + 1] = max(problem.group_sizes[g], 0);
    __syncthreads();
    if (threadIdx.x < 32) accumulate(problem.m);
    __syncthreads();

    const int64_t row_halves = problem.n * size_of(problem.y_type) / 2;
    const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
    for (int64_t i = rows_before_[groups_] * row_halves + thread; i < problem.m * row_halves;
         i += int64_t{gridDim.x} * blockDim.x) {
      static_cast<uint16_t*>(problem.y)[i] = 0;
    }
  }

  __device__ int size() const { return groups_ ? tiles_before_[groups_] : ceil_div<uint32_t>(m_, tile_); }

  __device__ TokenTile operator[](int index) const {
    if (!groups_) return {0, index * tile_, min(tile_, m_ - index * tile_)};
    int group = 0;  // Becomes the last group that starts at or before this tile.
    for (int step = 1 << (31 - __clz(groups_)); step; step /= 2) {
      if (group + step < groups_ && tiles_before_[group + step] <= index) group += step;
    }
    const int first = rows_before_[group] + (index - tiles_before_[group]) * tile_;
    return {group, first, min(tile_, rows_before_[group + 1] - first)};
  }

 private:
  // The inclusive sums over the warp's lanes, which stop growing at `limit`.
  static __device__ uint32_t running_sum(uint32_t value, uint32_t limit) {
    for (int distance = 1; distance < 32; distance *= 2) {
      const uint32_t earlier = __shfl_up_sync(~0u, value, distance);
      if (threadIdx.x >= distance) value = min(value + earlier, limit);
    }
    return value;
  }

  // One warp turns the sizes into running totals. Each lane takes a run of groups.
  __device__ void accumulate(uint32_t m) {
    const int run = ceil_div(groups_, 32);
    const int begin = min(int(threadIdx.x) * run, groups_), end = min(begin + run, groups_);
    auto before_lane = [m](uint32_t total) {
      const uint32_t earlier = __shfl_up_sync(~0u, running_sum(total, m), 1);
      return threadIdx.x ? earlier : 0;
    };

    uint32_t rows = 0, tiles = 0;
    for (int g = begin; g < end; ++g) rows = min(rows + rows_before_[g + 1], m);
    rows = before_lane(rows);
    for (int g = begin; g < end; ++g) {
      const uint32_t size = min(uint32_t(rows_before_[g + 1]), m - rows);
      rows_before_[g + 1] = rows += size;
      tiles_before_[g + 1] = tiles += ceil_div<uint32_t>(size, tile_);
    }
    const uint32_t earlier_tiles = before_lane(tiles);
    for (int g = begin; g < end; ++g) tiles_before_[g + 1] += earlier_tiles;
    if (threadIdx.x == 0) rows_before_[0] = tiles_before_[0] = 0;
  }

  int* rows_before_;   // [groups + 1]
  int* tiles_before_;  // [groups + 1]
  int groups_, m_, tile_;  // groups_ is 0 for a dense product.
};

}  // namespace nvfp4
