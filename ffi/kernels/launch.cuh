// Launches a kernel that needs clusters or much shared memory.
#pragma once

#include <cuda_runtime.h>

namespace nvfp4 {

struct Grid {
  dim3 blocks;
  int cluster_blocks;  // Along x.
  dim3 threads;
  int shared_bytes;
};

template <class... Arguments>
cudaError_t launch_clusters(void (*kernel)(Arguments...), Grid grid, cudaStream_t stream,
                            const Arguments&... arguments) {
  // Always the device's whole limit: were it each launch's own need, one thread could lower it under another.
  int device, limit;
  if (auto status = cudaGetDevice(&device)) return status;
  if (auto status = cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device))
    return status;
  if (auto status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit))
    return status;

  cudaLaunchAttribute cluster = {};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  cudaLaunchConfig_t config = {};
  config.gridDim = grid.blocks;
  config.blockDim = grid.threads;
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream;
  config.attrs = &cluster;
  config.numAttrs = grid.cluster_blocks > 1;
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace nvfp4
