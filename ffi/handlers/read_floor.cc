#include "kernels/read_floor.h"

#include "handlers/common.h"

namespace nvfp4 {
namespace {

ffi::Error run(cudaStream_t stream, Buffer data, Result sink) {
  NVFP4_RETURN_IF_ERROR(check_rank("data", data, 2));
  const int64_t vectors = data.dimensions()[0];
  NVFP4_RETURN_IF_ERROR(check_buffer("data", data, ffi::U8, {vectors, 16}));
  NVFP4_RETURN_IF_ERROR(check_buffer("the result", *sink, ffi::U32, {1}));
  auto* word = static_cast<uint32_t*>(sink->untyped_data());
  return cuda_status("read_floor", launch_read_floor(data.untyped_data(), vectors, word, stream));
}

NVFP4_HANDLER(read_floor, run, bind_stream().Arg<Buffer>().Ret<Buffer>());

}  // namespace
}  // namespace nvfp4
