// What Python can learn about the SM120 path without a GPU.
#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include "kernels/gemm_sm120/gemm.h"
#include "kernels/gemm_sm120/swizzle.h"
#include "registry.h"

namespace nvfp4::sm120 {
namespace {

const Binding kBinding([](nanobind::module_& module) {
  module.attr("SM120_EMULATED") = bool{NVFP4_SM120_EMULATED};
  module.attr("SM120_SHARED_MEMORY") = std::vector<int>{
      Gemm<128, 2>::shared_memory(), Gemm<256, 2>::shared_memory(), Gemm<128, 4>::shared_memory()};
  module.def("sm120_swizzled_offset", &swizzled_offset);
  module.def("sm120_cutlass_offset", &Gemm<128, 2>::scale_offset);
});

}  // namespace
}  // namespace nvfp4::sm120
