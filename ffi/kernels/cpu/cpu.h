// Products and attention on a CPU. Nothing here knows of XLA or Python.
#pragma once

#include <vector>

#include "kernels/common/problem.h"
#include "kernels/cpu/path.h"
#include "kernels/cpu/threads.h"

namespace nvfp4::cpu {

// The paths that this CPU can run, fastest first.
const std::vector<const Path*>& supported_paths();

constexpr Forms kFusedForms = kEveryForm & ~kCombine;

// Computes a problem whose x is not split. False if memory ran out.
bool matmul(const MatmulProblem& problem, const Path& path, const ThreadPool& pool);

// The same for the gradient of x, y [m, k] = x [m, n] * w, which has no bias and no fused form.
bool transposed(const MatmulProblem& problem, const Path& path, const ThreadPool& pool);

// The same for one row and a dense matrix.
bool dense(const DenseProblem& problem, const Path& path, const ThreadPool& pool);

// The same for attention. It reads only the filled part of the cache.
bool attention(const AttentionProblem& problem, const Path& path, const ThreadPool& pool);

}  // namespace nvfp4::cpu
