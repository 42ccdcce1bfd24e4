// The handlers of a tensor-core kernel. Python chooses the tiling, and passes its fields as an attribute.
#pragma once

#include <cstring>

#include "handlers/common.h"
#include "plan/plan.h"

namespace nvfp4 {

using TilingFields = ffi::Span<const int32_t>;

template <class Tiling>
using Launch = cudaError_t (*)(const MatmulProblem&, const Tiling&, cudaStream_t);

template <class Tiling>
ffi::Error launch_checked(const char* kernel, Launch<Tiling> launch, const MatmulProblem& problem,
                          TilingFields fields, int32_t ordinal, cudaStream_t stream) {
  auto refuse = [&](const std::string& cause) {
    return ffi::Error::InvalidArgument(std::string("jax_nvfp4: ") + kernel +
                                       " cannot run this call: " + cause);
  };
  if (fields.size() * sizeof(int32_t) != sizeof(Tiling))
    return refuse("its tiling has the wrong number of fields");
  Tiling tiling;
  std::memcpy(&tiling, fields.begin(), sizeof(tiling));

  Target device;
  NVFP4_RETURN_IF_ERROR(device_attributes(ordinal, &device));
  // A GPU that runs PTX made for an older one has only that one's features.
  if (NVFP4_PTX_ARCH < 90) device.capability = std::min(device.capability, NVFP4_PTX_ARCH);
  const Workload work = {problem.m, problem.n, problem.k, problem.group_sizes ? problem.groups : 0,
                         problem.x_type};
  const std::string cause = obstacle(work, tiling, device);
  return cause.empty() ? cuda_status(kernel, launch(problem, tiling, stream)) : refuse(cause);
}

// The device, x and the weight's three buffers.
inline auto bind_product() {
  return bind_stream().Ctx<ffi::DeviceOrdinal>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>();
}

}  // namespace nvfp4
