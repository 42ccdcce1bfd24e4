// The planner, for Python. A tiling is a dict of its fields.
#include "plan/plan.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "registry.h"

namespace nvfp4 {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

template <class Tiling>
nb::dict fields_of(Tiling tiling) {
  nb::dict fields;
  tiling.for_each_field([&](const char* name, int value) { fields[name] = value; });
  return fields;
}

template <class Tiling>
nb::list list_candidates(const ProblemShape& shape, const Device& device) {
  nb::list list;
  for (const auto& [tiling, microseconds] : candidates<Tiling>(shape, device)) {
    list.append(nb::make_tuple(fields_of(tiling), microseconds));
  }
  return list;
}

const Binding kBinding([](nb::module_& module) {
  nb::class_<ProblemShape>(module, "ProblemShape")
      .def(
          "__init__",
          [](ProblemShape* shape, int64_t m, int64_t n, int64_t k, int64_t groups, bool ragged, bool float32,
             bool float16, bool norm, bool gated, bool residual, bool gather,
             const std::vector<int64_t>& result_n, int64_t combined_tokens, int64_t combined_terms) {
            if (result_n.size() > kMaxWeights) throw nb::value_error("a kernel takes three weights at most");
            new (shape) ProblemShape{
                m, n, k, groups, ragged, float32 ? DType::kF32 : float16 ? DType::kF16 : DType::kBF16};
            shape->forms = norm * kNorm | (result_n.size() > 1) * kSeveralResults | gated * kGated |
                           gather * kGather | (combined_tokens ? kCombine : residual * kResidual);
            if (result_n.size() > 1) std::copy(result_n.begin(), result_n.end(), shape->result_n.begin());
            shape->combined_tokens = combined_tokens, shape->combined_terms = combined_terms;
          },
          "m"_a, "n"_a, "k"_a, "groups"_a, "ragged"_a, "float32"_a, "float16"_a = false, "norm"_a = false,
          "gated"_a = false, "residual"_a = false, "gather"_a = false, "result_n"_a = std::vector<int64_t>(),
          "combined_tokens"_a = 0, "combined_terms"_a = 0);
  nb::class_<Device>(module, "Device")
      .def(
          "__init__",
          [](Device* device, int capability, int sm_count, int shared_memory) {
            if (sm_count < 1) throw nb::value_error("a GPU has at least one SM");
            new (device) Device{capability, sm_count, shared_memory};
          },
          "capability"_a, "sm_count"_a, "shared_memory"_a);

  module.def("fp8_obstacle", shape_obstacle<Fp8Tiling>);
  module.def("fp8_candidates", list_candidates<Fp8Tiling>);
  module.def("mma_obstacle", shape_obstacle<MmaTiling>);
  module.def("mma_candidates", list_candidates<MmaTiling>);
  module.def("wgmma_obstacle", shape_obstacle<WgmmaTiling>);
  module.def("wgmma_candidates", list_candidates<WgmmaTiling>);
  module.def("wgmma_scratch_bytes", [](const nb::dict& fields) {
    WgmmaTiling tiling;
    tiling.for_each_field([&](const char* name, int& value) { value = nb::cast<int>(fields[name]); });
    return tiling.scratch_bytes();
  });
  module.def("transposed_obstacle", shape_obstacle<TransposedTiling>);
  module.def("transposed_candidates", list_candidates<TransposedTiling>);
  module.def("gemv_tiling", [](int64_t group_m) { return fields_of(gemv_tiling(group_m)); });
  module.def("sm120_tiling", [](int64_t m, int64_t n, int result_bytes, int sm_count) {
    if (m < 1 || n < 1 || sm_count < 1) throw nb::value_error("sizes must be positive");
    return fields_of(sm120_tiling(m, n, result_bytes, sm_count));
  });
  module.def("dequantize_microseconds", dequantize_microseconds);
});

}  // namespace
}  // namespace nvfp4
