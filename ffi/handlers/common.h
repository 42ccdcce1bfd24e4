// What every handler shares: registration, checks of XLA's buffers, device attributes and errors.
//
// Python has checked a call already, but a custom call can also come from a stored or hand-made program. So a
// handler checks every buffer before it touches CUDA, and reports instead of aborting. It never allocates or
// synchronizes, which lets XLA record it in a CUDA graph.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>

#include "kernels/problem.h"
#include "plan/plan.h"
#include "registry.h"
#include "xla/ffi/api/ffi.h"

#define NVFP4_RETURN_IF_ERROR(expression)                                      \
  do {                                                                         \
    if (::xla::ffi::Error error = (expression); error.failure()) return error; \
  } while (false)

// Makes `function` the custom-call target "nvfp4_<name>". The last argument is its xla::ffi binding.
#define NVFP4_HANDLER(name, function, ...)                            \
  XLA_FFI_DEFINE_HANDLER(name##_handler, function, (__VA_ARGS__),     \
                         {::xla::ffi::Traits::kCmdBufferCompatible}); \
  [[maybe_unused]] static const bool name##_registered =              \
      ::nvfp4::handlers().emplace("nvfp4_" #name, reinterpret_cast<void*>(name##_handler)).second

namespace nvfp4 {

namespace ffi = xla::ffi;

using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<ffi::AnyBuffer>;
using Shape = std::initializer_list<int64_t>;

// The start of every binding. The function's first parameter is the cudaStream_t.
inline auto bind_stream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(); }

// The longest K. Kernels index within a row in 32 bits, and across rows in 64.
constexpr int64_t kMaxK = int64_t{1} << 30;

// A buffer of this rank, with no empty dimension.
ffi::Error check_rank(const char* name, const Buffer& buffer, size_t rank);

// An even K up to kMaxK.
ffi::Error check_k(int64_t k);

// A 16-byte aligned buffer of exactly this type and shape.
ffi::Error check_buffer(const char* name, const Buffer& buffer, ffi::DataType type, Shape shape);

// The same for a buffer that may be bfloat16, float16 or float32, and says which.
ffi::Error check_float_buffer(const char* name, const Buffer& buffer, Shape shape, DType* type);

// The three leaves of packed matrices with K = `k`, whose row scales are `rows`: {n} or {groups, n}.
ffi::Error check_weight(const Buffer& codes, const Buffer& block_scales, const Buffer& scale_bits, Shape rows,
                        int64_t k);

// The one buffer that may end a call's arguments.
ffi::Error parse_optional(const char* name, ffi::RemainingArgs arguments, std::optional<Buffer>* buffer);

// How a kernel takes float32 x: as it is, or as bfloat16 [m, 2, k].
enum class Float32 { kWhole, kAsTerms };

// Checks y[m, n] = x[m, k] * w[n, k]^T + bias, where `bias` holds one buffer [n] or none, and describes it.
ffi::Error parse_matmul(const Buffer& x, const Buffer& codes, const Buffer& block_scales,
                        const Buffer& scale_bits, ffi::RemainingArgs bias, const Buffer& y,
                        MatmulProblem* problem, Float32 float32 = Float32::kWhole);

// The same for w[groups, n, k] and group_sizes int32[groups].
ffi::Error parse_ragged_dot(const Buffer& x, const Buffer& codes, const Buffer& block_scales,
                            const Buffer& scale_bits, const Buffer& group_sizes, const Buffer& y,
                            MatmulProblem* problem, Float32 float32 = Float32::kWhole);

// Success, or an error that names the kernel and what CUDA said.
ffi::Error cuda_status(const char* kernel, cudaError_t status);

// For the ordinal that ffi::DeviceOrdinal gives. CUDA is asked once per device.
ffi::Error device_attributes(int32_t ordinal, Target* attributes);

}  // namespace nvfp4
