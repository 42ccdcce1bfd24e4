#include "kernels/codec/dequantize.h"

#include "handlers/buffers.h"
#include "handlers/handler.h"

namespace nvfp4 {
namespace {

ffi::Error run(cudaStream_t stream, Buffer codes, Buffer block_scales, Buffer scale_bits, Result a,
               bool transposed) {
  NVFP4_RETURN_IF_ERROR(check_rank("codes", codes, 3));
  DequantizeProblem p{};
  p.batch = codes.dimensions()[0];
  p.n = codes.dimensions()[1];
  p.k = 2 * codes.dimensions()[2];
  p.transposed = transposed;
  NVFP4_RETURN_IF_ERROR(check_weight(codes, block_scales, scale_bits, {p.batch, p.n}, p.k));
  const int64_t height = transposed ? p.k : p.n, width = transposed ? p.n : p.k;
  NVFP4_RETURN_IF_ERROR(check_float_buffer("the result", *a, {p.batch, height, width}, &p.a_type));
  p.codes = data<uint8_t>(codes);
  p.block_scales = data<uint8_t>(block_scales);
  p.row_scales = data<float>(scale_bits);
  p.a = a->untyped_data();
  return cuda_status("dequantize", launch_dequantize(p, stream));
}

NVFP4_HANDLER(dequantize, run,
              bind_stream().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>().Attr<bool>("transposed"),
              load_dequantize);

}  // namespace
}  // namespace nvfp4
