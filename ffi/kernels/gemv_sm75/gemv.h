// The CUDA-core kernel, and how it tiles a problem.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/problem.h"

namespace nvfp4 {

struct GemvTiling {
  int tile_m;  // Rows of x that share one reading of the weight: 1, 2, 4 or 8. All give the same bits.

  template <class Visit>
  void for_each_field(Visit visit) {
    visit("tile_m", tile_m);
  }

  static constexpr int kMaxTileM = 8;
};

cudaError_t load_gemv();

// For any even k, and operands at any address. Groups must be equal.
cudaError_t launch_gemv(const MatmulProblem& problem, const GemvTiling& tiling, cudaStream_t stream);

}  // namespace nvfp4
