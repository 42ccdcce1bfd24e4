#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace nvfp4 {

// Reads `vectors` x 16 aligned bytes and does nothing with them. `*sink` is left with no meaningful value.
cudaError_t launch_read_floor(const void* data, int64_t vectors, uint32_t* sink, cudaStream_t stream);

}  // namespace nvfp4
