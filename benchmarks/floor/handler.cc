#include "handlers/handler.h"

#include "handlers/buffers.h"

namespace nvfp4 {

// Reads `vectors` x 16 aligned bytes and does nothing with them. `*sink` is left with no meaningful value.
cudaError_t launch_read_floor(const void* data, int64_t vectors, uint32_t* sink, cudaStream_t stream);
cudaError_t load_read_floor();

namespace {

ffi::Error run(cudaStream_t stream, Buffer bytes, Result sink) {
  NVFP4_RETURN_IF_ERROR(check_rank("bytes", bytes, 2));
  const int64_t vectors = bytes.dimensions()[0];
  NVFP4_RETURN_IF_ERROR(check_buffer("bytes", bytes, ffi::U8, {vectors, 16}));
  NVFP4_RETURN_IF_ERROR(check_buffer("the result", *sink, ffi::U32, {1}));
  if (!is_aligned(bytes.untyped_data(), 16)) return invalid_argument("the floor reads only aligned bytes");
  return cuda_status("read_floor",
                     launch_read_floor(bytes.untyped_data(), vectors, data<uint32_t>(*sink), stream));
}

NVFP4_HANDLER(read_floor, run, bind_stream().Arg<Buffer>().Ret<Buffer>(), load_read_floor);

}  // namespace
}  // namespace nvfp4
