// Loads and launches kernels.
//
// CUDA loads a kernel at its first launch, which can deadlock while a collective runs on another GPU of the
// process. So a launch takes only a `preloaded<kernel>()`, and naming one puts the kernel on the list that
// `load_listed_kernels` loads before any program runs.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <climits>
#include <vector>

#include "kernels/common/portable.h"

namespace nvfp4 {

template <class Function>
struct Preloaded {
  Function function;
};

namespace {  // Each source file has its own list, so a GPU loads only the families that it runs.

std::vector<const void*>& listed_kernels() {
  static std::vector<const void*> kernels;
  return kernels;
}

// Its initializer runs when the module is imported.
template <auto kKernel>
const bool kIsListed = (listed_kernels().push_back(reinterpret_cast<const void*>(kKernel)), true);

template <auto kKernel>
Preloaded<decltype(kKernel)> preloaded() {
  static_cast<void>(kIsListed<kKernel>);
  return {kKernel};
}

// Loads this source file's kernels onto the current device. Asking for a kernel's attributes does that.
cudaError_t load_listed_kernels() {
  for (const void* kernel : listed_kernels()) {
    cudaFuncAttributes attributes;
    if (auto status = cudaFuncGetAttributes(&attributes, kernel)) return status;
  }
  return cudaSuccess;
}

}  // namespace

// Returns f(T{}) for the C++ type T of `type`.
template <class F>
auto with_type(DType type, F f) {
  return type == DType::kBF16 ? f(__nv_bfloat16{}) : type == DType::kF16 ? f(__half{}) : f(float{});
}

struct LaunchShape {
  dim3 blocks, threads;
  int shared_bytes = 0;            // Dynamic. A kernel that takes any has no static shared memory.
  int cluster_blocks = 1;          // Along x.
  bool overlaps_previous = false;  // Programmatic dependent launch, after a kernel of the same handler.
};

template <class Function, class... Arguments>
cudaError_t launch(Preloaded<Function> kernel, LaunchShape shape, cudaStream_t stream,
                   const Arguments&... arguments) {
  if (shape.shared_bytes) {
    // Always the device's limit: were it each launch's own need, one thread could lower it under another.
    int device, limit;
    if (auto status = cudaGetDevice(&device)) return status;
    if (auto status = cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device))
      return status;
    if (auto status =
            cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, limit))
      return status;
  }

  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config = {};
  if (shape.cluster_blocks > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {static_cast<unsigned>(shape.cluster_blocks), 1, 1};
  }
  if (shape.overlaps_previous) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  config.gridDim = shape.blocks;
  config.blockDim = shape.threads;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = stream;
  config.attrs = attributes;
  return cudaLaunchKernelEx(&config, kernel.function, arguments...);
}

// Launches a grid along x, the only dimension that goes beyond 65,535 blocks.
template <class Function, class... Arguments>
cudaError_t launch_1d(Preloaded<Function> kernel, int64_t blocks, dim3 threads, cudaStream_t stream,
                      const Arguments&... arguments) {
  if (blocks > INT_MAX) return cudaErrorInvalidConfiguration;
  return launch(kernel, {dim3(blocks), threads}, stream, arguments...);
}

}  // namespace nvfp4
