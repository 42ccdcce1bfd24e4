// The one place where tiles are chosen: which tilings of a kernel can run a problem on a GPU, and how long
// each should take.
//
// These are pure functions of shapes, and need no GPU. Python ranks the tilings while it lowers a call, and
// handlers check the one that they are given.
//
// The estimates are in microseconds on an H200, whose measurements their constants were fitted to. Another
// GPU counts as an H200 with its number of SMs and bandwidth to match. That ranks tilings, and predicts no
// time.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "kernels/fp8_sm90/fp8.h"
#include "kernels/gemm_sm120/gemm.h"
#include "kernels/gemv_sm75/gemv.h"
#include "kernels/mma_sm80/mma.h"
#include "kernels/transposed_sm90/transposed.h"
#include "kernels/wgmma_sm90/wgmma.h"

namespace nvfp4 {

struct ProblemShape {
  int64_t m, n, k;  // n counts the rows of every weight.
  int64_t groups;   // 0 for a dense product.
  bool ragged;      // Otherwise the groups are equal.
  DType x_type;
  Forms forms = 0;
  std::array<int64_t, kMaxWeights> result_n = {};   // With kSeveralResults, each weight's part of n.
  int64_t combined_tokens = 0, combined_terms = 0;  // With kCombine, the sum's rows and the terms of each.

  // The tiles of `tile_n` weight rows. None spans two results, and a gated one is half gate and half up.
  int64_t n_tiles(int tile_n) const {
    if (!(forms & kSeveralResults)) return ceil_div(n, tile_n);
    int64_t tiles = 0;
    for (int64_t part : result_n) tiles += ceil_div(part, tile_n);
    return tiles;
  }
};

struct Device {
  int capability;  // 90 for SM90.
  int sm_count;
  int shared_memory;  // The most that one block can opt in to, in bytes.
};

template <class Tiling>
struct Candidate {
  Tiling tiling;
  double microseconds;
};

// Why a tensor-core kernel cannot take this shape on any GPU, or "".
template <class Tiling>
std::string shape_obstacle(const ProblemShape& shape);

// Its tilings that are worth running, fastest first. There is at least one where it has no obstacle.
template <class Tiling>
std::vector<Candidate<Tiling>> candidates(const ProblemShape& shape, const Device& device);

// Why this tiling cannot run, or "".
std::string obstacle(const ProblemShape& shape, const Fp8Tiling& tiling, const Device& device);
std::string obstacle(const ProblemShape& shape, const GemvTiling& tiling, const Device& device);
std::string obstacle(const ProblemShape& shape, const MmaTiling& tiling, const Device& device);
std::string obstacle(const ProblemShape& shape, const WgmmaTiling& tiling, const Device& device);
std::string obstacle(const ProblemShape& shape, const TransposedTiling& tiling, const Device& device);

// The tiling that reads the weight the fewest times, for this many rows of x in a group.
GemvTiling gemv_tiling(int64_t group_m);

sm120::GemmTiling sm120_tiling(int64_t m, int64_t n, int result_bytes, int sm_count);

// The dequantizer followed by cuBLAS, for one matrix.
double dequantize_microseconds(const ProblemShape& shape, const Device& device);

}  // namespace nvfp4
