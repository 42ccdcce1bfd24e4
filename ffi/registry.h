// How a source file adds an FFI handler or Python functions to the module, without editing module.cc.
#pragma once

#include <cuda_runtime_api.h>

#include <map>
#include <string>
#include <vector>

namespace nanobind {
class module_;
}

namespace nvfp4 {

// An XLA_FFI_Handler* for each stage of the FFI that a custom call takes part in.
struct HandlerStages {
  void *initialize, *execute;
};

// By custom-call target. NVFP4_HANDLER in handlers/handler.h fills it.
inline std::map<std::string, HandlerStages>& handlers() {
  static std::map<std::string, HandlerStages> all;
  return all;
}

// Loads one source file's kernels onto the current device.
using KernelLoader = cudaError_t (*)();

// How many times a KernelLoader has run, over all devices.
int loaded_sources();

// Define one at namespace scope: `const Binding kBinding([](nanobind::module_& m) { m.def(...); });`
struct Binding {
  using Define = void (*)(nanobind::module_&);

  explicit Binding(Define define) { all().push_back(define); }

  static std::vector<Define>& all() {
    static std::vector<Define> bindings;
    return bindings;
  }
};

}  // namespace nvfp4
