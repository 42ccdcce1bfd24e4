// Which tilings of the tensor-core kernels can run a problem on a GPU, and how long each should take.
//
// Pure functions of shapes, with no CUDA: Python ranks the tilings while it lowers a call, handlers check the
// one they are given, and tests do both without a GPU.
//
// The estimates are in microseconds on an H200, whose measurements their constants were fitted to. Another
// GPU counts as an H200 with its number of SMs and bandwidth to match. That ranks tilings, and predicts no
// time.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/problem.h"
#include "kernels/tiling.h"

namespace nvfp4 {

struct Workload {
  int64_t m, n, k;
  int64_t groups;  // 0 for a dense product.
  DType x_type;
};

struct Target {
  int capability;  // 90 for SM90.
  int sm_count;
  int shared_memory;  // The most that one block can opt in to, in bytes.
};

template <class Tiling>
struct Candidate {
  Tiling tiling;
  double microseconds;
};

// Why a kernel cannot take these shapes on any GPU, or "".
std::string mma_obstacle(const Workload& work);
std::string wgmma_obstacle(const Workload& work);

// Why this tiling cannot run, or "".
std::string obstacle(const Workload& work, const MmaTiling& tiling, const Target& target);
std::string obstacle(const Workload& work, const WgmmaTiling& tiling, const Target& target);

// The tilings worth running, fastest first. There is at least one where the kernel has no obstacle.
std::vector<Candidate<MmaTiling>> mma_candidates(const Workload& work, const Target& target);
std::vector<Candidate<WgmmaTiling>> wgmma_candidates(const Workload& work, const Target& target);

// The dequantizer followed by cuBLAS, for a dense product.
double dequantize_microseconds(const Workload& work, const Target& target);

}  // namespace nvfp4
