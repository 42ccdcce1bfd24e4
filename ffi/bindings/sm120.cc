// What Python can learn about the SM120 path without a GPU.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "kernels/gemm_sm120.h"
#include "kernels/plan_sm120.h"
#include "kernels/swizzle_sm120.h"
#include "registry.h"

namespace nvfp4::sm120 {
namespace {

const Binding kBinding([](nanobind::module_& module) {
  module.attr("SM120_EMULATED") = bool{NVFP4_SM120_EMULATED};
  module.attr("SM120_SHARED_MEMORY") = std::vector<int>{
      Gemm<128, 2>::shared_memory(), Gemm<256, 2>::shared_memory(), Gemm<128, 4>::shared_memory()};
  module.def("sm120_swizzled_offset", &swizzled_offset);
  module.def("sm120_cutlass_offset", &Gemm<128, 2>::scale_offset);
  module.def("sm120_plan", [](int m, int n, int result_bytes, int sm_count) {
    if (m < 1 || n < 1 || sm_count < 1) throw nanobind::value_error("sizes must be positive");
    const int tile_m = choose_tile_m(m, n, result_bytes, sm_count);
    return std::pair(tile_m, choose_band(m, n, tile_m));
  });
});

}  // namespace
}  // namespace nvfp4::sm120
