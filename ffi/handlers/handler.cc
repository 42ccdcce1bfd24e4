#include "handlers/handler.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <set>

namespace nvfp4 {
namespace {

std::mutex loading_mutex;
std::set<std::pair<int32_t, KernelLoader>> loaded;

}  // namespace

ffi::Error load_once(int32_t ordinal, std::initializer_list<KernelLoader> loaders) {
  const std::lock_guard lock(loading_mutex);
  for (KernelLoader load : loaders) {
    if (loaded.count({ordinal, load})) continue;
    NVFP4_RETURN_IF_ERROR(cuda_status("loading the kernels", load()));
    loaded.emplace(ordinal, load);
  }
  return ffi::Error::Success();
}

int loaded_sources() {
  const std::lock_guard lock(loading_mutex);
  return loaded.size();
}

ffi::Error cuda_status(const char* step, cudaError_t status) {
  if (status == cudaSuccess) return ffi::Error::Success();
  return ffi::Error::Internal(std::string("jax_nvfp4: ") + step + " failed: " + cudaGetErrorString(status));
}

ffi::Error describe_device(int32_t ordinal, Device* device) {
  static std::mutex mutex;
  static std::map<int32_t, Device> known;
  const std::lock_guard lock(mutex);
  if (!known.count(ordinal)) {
    const auto ask = [&](cudaDeviceAttr attribute, int* value) {
      return cuda_status("the device query", cudaDeviceGetAttribute(value, attribute, ordinal));
    };
    int major, minor, sm_count, shared_memory;
    NVFP4_RETURN_IF_ERROR(ask(cudaDevAttrComputeCapabilityMajor, &major));
    NVFP4_RETURN_IF_ERROR(ask(cudaDevAttrComputeCapabilityMinor, &minor));
    NVFP4_RETURN_IF_ERROR(ask(cudaDevAttrMultiProcessorCount, &sm_count));
    NVFP4_RETURN_IF_ERROR(ask(cudaDevAttrMaxSharedMemoryPerBlockOptin, &shared_memory));
    // A GPU that runs PTX made for an older one has only that one's features.
    const int capability = 10 * major + minor;
    known[ordinal] = {NVFP4_PTX_ARCH < 90 ? std::min(capability, NVFP4_PTX_ARCH) : capability, sm_count,
                      shared_memory};
  }
  *device = known[ordinal];
  return ffi::Error::Success();
}

}  // namespace nvfp4
