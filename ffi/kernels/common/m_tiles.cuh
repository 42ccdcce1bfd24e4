// Cuts M into tiles that each meet one weight matrix. Both tensor-core kernels schedule from it, so that a
// dense product is a grouped one with a single group.
#pragma once

#include <cstdint>

#include "kernels/common/problem.h"
#include "kernels/common/tensor_core.h"
#include "kernels/common/unaligned.cuh"
#include "kernels/ptx/sm80.cuh"

namespace nvfp4 {

struct MTile {
  int group;
  int begin;  // The first row of x.
  int size;   // 0 for the tiles of group sizes that run past the end of x.
};

// Every block sums the group sizes for itself, so they stay on the device and need no launch of their own.
// An empty group has no tile, and its weights are never touched. kAligned is about y and the group sizes.
// kFused is for a kernel that takes several results or a residual.
template <bool kAligned, bool kFused = false>
class MTiles {
 public:
  // The whole grid calls this. With groups, it also writes the rows of y that belong to none.
  __device__ MTiles(const MatmulProblem& problem, bool grouped, int tile_m, uint2* table)
      : before_(table), groups_(grouped ? problem.groups : 0), m_(problem.m), tile_m_(tile_m) {
    if (!grouped) return;
    fill_table(problem.group_sizes);
    __syncthreads();
    if (before_[groups_].x == m_) return;
    if constexpr (kFused) {
      const Fusion& fusion = problem.fusion;
#pragma unroll 1
      for (int i = 0; i < fusion.results(); ++i)
        write_unused_rows(fusion.weights[i].epilogue, fusion.weights[i].n, fusion.residual);
    } else {
      write_unused_rows(problem.epilogue, problem.n, {});
    }
  }

  // Only with groups: the host knows it for a dense product.
  __device__ int size() const { return before_[groups_].y; }

  // A whole warp calls this, with one index.
  __device__ MTile operator[](uint32_t index) const {
    if (!groups_) return {0, int(index * tile_m_), int(min(tile_m_, m_ - index * tile_m_))};
    uint32_t group = 0;
#pragma unroll 4
    for (uint32_t g = threadIdx.x % 32; g < groups_; g += 32) group += before_[g + 1].y <= index;
    group = __reduce_add_sync(~0u, group);
    const uint32_t end = before_[group + 1].x;
    const uint32_t begin = min(before_[group].x + (index - before_[group].y) * tile_m_, end);
    return {int(group), int(begin), int(min(tile_m_, end - begin))};
  }

 private:
  static __device__ uint32_t threads() { return blockDim.x * blockDim.y * blockDim.z; }

  // Their product is zero.
  __device__ void write_unused_rows(const Epilogue& epilogue, int64_t n, OptionalOperand residual) const {
    const int64_t block = blockIdx.y * gridDim.x + blockIdx.x, thread = block * threads() + thread_index();
#pragma unroll 1
    for (int64_t i = before_[groups_].x * n + thread; i < m_ * n;
         i += int64_t{gridDim.x * gridDim.y} * threads()) {
      store_results<kAligned>(epilogue, i, 0, 1, residual.data ? load_float<kAligned>(residual, i) : 0, 0);
    }
  }

  __device__ void fill_table(const int32_t* sizes) {
    if (thread_index() == 0) before_[0] = {0, 0};
    if (sizes) return scan(sizes);
    const uint32_t rows = m_ / groups_, tiles = ceil_div(rows, tile_m_);
#pragma unroll 1
    for (uint32_t g = thread_index() + 1; g <= groups_; g += threads()) before_[g] = {g * rows, g * tiles};
  }

  // A prefix sum. A warp takes 32 groups at a time, and sums the earlier ones itself to avoid a barrier.
  __device__ void scan(const int32_t* sizes) {
    const uint32_t lane = threadIdx.x % 32, most_tiles = m_ / tile_m_ + groups_;
    auto add = [&](uint2 a, uint2 b) { return uint2{min(a.x + b.x, m_), min(a.y + b.y, most_tiles)}; };
    auto load = [&](uint32_t g) {
      return g < groups_ ? min(uint32_t(max(load_global<int32_t, kAligned>(sizes + g), 0)), m_) : 0;
    };
    auto with_tiles = [&](uint32_t rows) { return uint2{rows, ceil_div(rows, tile_m_)}; };

#pragma unroll 1
    for (uint32_t g = thread_index(); g - lane < groups_; g += threads()) {
      const uint32_t size = load(g);
      uint2 earlier = {0, 0};
#pragma unroll 1
      for (uint32_t first = lane; first < g; first += 128) {
        uint32_t rows[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) rows[i] = first + 32 * i < g ? load(first + 32 * i) : 0;
#pragma unroll
        for (uint32_t count : rows) earlier = add(earlier, with_tiles(count));
      }
      uint2 own = with_tiles(size);
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const uint2 below = {__shfl_up_sync(~0u, own.x, distance), __shfl_up_sync(~0u, own.y, distance)};
        if (lane >= distance) own = add(own, below);
        earlier = add(earlier,
                      {__shfl_xor_sync(~0u, earlier.x, distance), __shfl_xor_sync(~0u, earlier.y, distance)});
      }
      if (g < groups_) before_[g + 1] = add(earlier, own);
    }
  }

  uint2* before_;                 // [groups + 1]: the rows and the tiles before each group.
  uint32_t groups_, m_, tile_m_;  // groups_ is 0 for a dense product.
};

}  // namespace nvfp4
