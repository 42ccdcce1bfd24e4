// How a handler reports a call that it cannot run. Nothing here needs CUDA.
#pragma once

#include <string>

#include "xla/ffi/api/ffi.h"

#define NVFP4_RETURN_IF_ERROR(expression)                                      \
  do {                                                                         \
    if (::xla::ffi::Error error = (expression); error.failure()) return error; \
  } while (false)

namespace nvfp4 {

namespace ffi = xla::ffi;

inline ffi::Error invalid_argument(const std::string& message) {
  return ffi::Error::InvalidArgument("jax_nvfp4: " + message);
}

}  // namespace nvfp4
