// The Python module jax_nvfp4._native: what was built, and whatever the other files registered.
#include <cuda_runtime_api.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include "registry.h"

namespace nb = nanobind;

NB_MODULE(_native, m) {
  m.attr("ARCHITECTURES") = std::vector<int>{NVFP4_ARCHS};
  m.attr("PTX_ARCHITECTURE") = NVFP4_PTX_ARCH;
  m.attr("CUDA_VERSION") = CUDART_VERSION;

  m.def("driver_version", [] {
    int version = 0;  // Stays 0 where there is no driver.
    cudaDriverGetVersion(&version);
    return version;
  });
  m.def("handlers", [] {
    nb::dict targets;
    for (const auto& [target, handler] : nvfp4::handlers()) {
      nb::dict stages;
      stages["initialize"] = nb::capsule(handler.initialize);
      stages["execute"] = nb::capsule(handler.execute);
      targets[target.c_str()] = stages;
    }
    return targets;
  });
  m.def("loaded_sources", nvfp4::loaded_sources);
  for (auto define : nvfp4::Binding::all()) define(m);
}
