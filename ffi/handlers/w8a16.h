// What the handlers of both FP8 kernels share.
#pragma once

#include "handlers/buffers.h"
#include "handlers/handler.h"
#include "kernels/w8a16_sm80/w8a16.h"

namespace nvfp4 {

inline auto bind_w8a16() {
  return bind_stream()
      .Ctx<ffi::DeviceOrdinal>()
      .Arg<Buffer>()  // x
      .Arg<Buffer>()  // values
      .Arg<Buffer>()  // scale_bits
      .RemainingArgs()
      .Ret<Buffer>()
      .Attrs();
}

ffi::Error parse_w8a16(const Buffer& x, const Buffer& values, const Buffer& scale_bits,
                       OptionalOperands optional, const Buffer& y, W8A16Problem* problem);

}  // namespace nvfp4
