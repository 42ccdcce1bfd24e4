// Finds the vector paths that this CPU can run.
#include <algorithm>

#include "kernels/cpu/cpu.h"

namespace nvfp4::cpu {

const std::vector<const Path*>& supported_paths() {
  static const auto paths = [] {
    std::vector<const Path*> all = {
#if defined(__x86_64__)
        &kAvx512, &kAvx2,
#elif defined(__aarch64__)
        &kNeon,
#endif
        &kPortable};
    all.erase(std::remove_if(all.begin(), all.end(), [](auto path) { return !path->is_supported(); }),
              all.end());
    return all;
  }();
  return paths;
}

}  // namespace nvfp4::cpu
