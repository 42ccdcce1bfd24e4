// The planner, for Python. Workloads, targets and tilings are tuples of their fields.
#include "plan/plan.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "registry.h"

namespace nvfp4 {
namespace {

using WorkloadFields = std::array<int64_t, 5>;  // The last is the size of an element of x.
using TargetFields = std::array<int, 3>;

template <class Tiling>
using Fields = std::array<int, sizeof(Tiling) / sizeof(int)>;

Workload workload(const WorkloadFields& f) {
  return {f[0], f[1], f[2], f[3], f[4] == 4 ? DType::kF32 : DType::kBF16};
}

Target target(const TargetFields& f) {
  if (f[1] < 1) throw nanobind::value_error("a GPU has at least one SM");
  return {f[0], f[1], f[2]};
}

template <class Tiling>
auto listed(const std::vector<Candidate<Tiling>>& candidates) {
  std::vector<std::pair<Fields<Tiling>, double>> list(candidates.size());
  for (size_t i = 0; i < list.size(); ++i) {
    std::memcpy(list[i].first.data(), &candidates[i].tiling, sizeof(Tiling));
    list[i].second = candidates[i].microseconds;
  }
  return list;
}

const Binding kBinding([](nanobind::module_& module) {
  module.def("mma_obstacle", [](WorkloadFields w) { return mma_obstacle(workload(w)); });
  module.def("wgmma_obstacle", [](WorkloadFields w) { return wgmma_obstacle(workload(w)); });
  module.def("mma_candidates",
             [](WorkloadFields w, TargetFields t) { return listed(mma_candidates(workload(w), target(t))); });
  module.def("wgmma_candidates", [](WorkloadFields w, TargetFields t) {
    return listed(wgmma_candidates(workload(w), target(t)));
  });
  module.def("dequantize_microseconds", [](WorkloadFields w, TargetFields t) {
    return dequantize_microseconds(workload(w), target(t));
  });
  module.def("mma_shared_bytes", [](WorkloadFields w, Fields<MmaTiling> f) {
    return MmaTiling{f[0], f[1], f[2], f[3], f[4], f[5]}.shared_bytes(workload(w).x_type, w[3]);
  });
  module.def("wgmma_shared_bytes", [](WorkloadFields w, Fields<WgmmaTiling> f) {
    const WgmmaTiling tiling = {f[0], f[1], f[2], f[3]};
    return tiling.shared_bytes(tiling.stages(w[3]), w[3]);
  });
});

}  // namespace
}  // namespace nvfp4
