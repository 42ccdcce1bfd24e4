// What every CUDA handler shares: registration, loading its kernels, device attributes and errors.
//
// Python has checked a call already, but a custom call can also come from a stored or hand-made program. So a
// handler checks every buffer before it touches CUDA, and reports instead of aborting. It never allocates or
// synchronizes, which lets XLA record it in a CUDA graph.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <initializer_list>
#include <string>

#include "handlers/errors.h"
#include "plan/plan.h"
#include "registry.h"

// Makes `function`, with its xla::ffi `binding`, the custom-call target "nvfp4_<name>".
//
// The other arguments load every kernel that it may launch. They run in the FFI's initialize stage, which
// XLA completes for a whole program before it executes any of it, collectives included.
#define NVFP4_HANDLER(name, function, binding, ...)                                                        \
  static ::xla::ffi::Error name##_load(int32_t ordinal, ::xla::ffi::RemainingArgs,                         \
                                       ::xla::ffi::RemainingRets, ::xla::ffi::Dictionary) {                \
    return ::nvfp4::load_once(ordinal, {__VA_ARGS__});                                                     \
  }                                                                                                        \
  XLA_FFI_DEFINE_HANDLER(name##_initialize, name##_load, ::nvfp4::bind_initialize(),                       \
                         {::xla::ffi::Traits::kCmdBufferCompatible});                                      \
  XLA_FFI_DEFINE_HANDLER(name##_execute, function, (binding), {::xla::ffi::Traits::kCmdBufferCompatible}); \
  [[maybe_unused]] static const bool name##_registered =                                                   \
      ::nvfp4::handlers()                                                                                  \
          .emplace("nvfp4_" #name, ::nvfp4::HandlerStages{reinterpret_cast<void*>(name##_initialize),      \
                                                          reinterpret_cast<void*>(name##_execute)})        \
          .second

namespace nvfp4 {

// The start of every binding. The function's first parameter is the cudaStream_t.
inline auto bind_stream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(); }

inline auto bind_initialize() {
  return ffi::Ffi::BindInitialize().Ctx<ffi::DeviceOrdinal>().RemainingArgs().RemainingRets().Attrs();
}

// Calls each loader that has not yet run for this device, which must be the current one.
ffi::Error load_once(int32_t ordinal, std::initializer_list<KernelLoader> loaders);

// Success, or an error that names the step and what CUDA said.
ffi::Error cuda_status(const char* step, cudaError_t status);

// For the ordinal that ffi::DeviceOrdinal gives. CUDA is asked once per device.
ffi::Error describe_device(int32_t ordinal, Device* device);

}  // namespace nvfp4
