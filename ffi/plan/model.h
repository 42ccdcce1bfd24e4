// What the planners of both tensor-core kernels share.
#pragma once

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <string>
#include <vector>

#include "plan/plan.h"

namespace nvfp4 {

// Why a kernel that steps through K by `step_k` cannot take these shapes, or "".
std::string tensor_core_obstacle(const ProblemShape& shape, int step_k);

// How many tiles M has. Ragged group sizes are unknown here, and taken to be uniformly random.
double m_tiles(const ProblemShape& shape, int tile_m);

// The time to read the weights, at this many bytes a microsecond for each SM. Empty groups are not read.
double read_microseconds(const ProblemShape& shape, const Device& device, double rate);

// How many clusters of this many blocks run at once, if a block fills an SM.
int resident_clusters(int blocks, const Device& device);

// What launch_combine adds to a product.
double combine_microseconds(const ProblemShape& shape, const Device& device);

// The time for things that overlap, but not perfectly: the less so, the lower the `power`.
inline double overlapped(double power, std::initializer_list<double> times) {
  double sum = 0;
  for (double time : times) sum += std::pow(time, power);
  return std::pow(sum, 1 / power);
}

template <class Tiling>
std::vector<Candidate<Tiling>> fastest_first(std::vector<Candidate<Tiling>> candidates) {
  std::stable_sort(candidates.begin(), candidates.end(),
                   [](const auto& a, const auto& b) { return a.microseconds < b.microseconds; });
  return candidates;
}

}  // namespace nvfp4
