// How a source file adds an FFI handler or Python functions to the module, without editing module.cc.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace nanobind {
class module_;
}

namespace nvfp4 {

// Custom-call target -> XLA_FFI_Handler*. NVFP4_HANDLER in handlers/common.h fills it.
inline std::map<std::string, void*>& handlers() {
  static std::map<std::string, void*> all;
  return all;
}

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
