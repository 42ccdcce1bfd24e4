#include "kernels/codec/quantize.h"

#include "handlers/buffers.h"
#include "handlers/handler.h"
#include "kernels/codec/block.h"

namespace nvfp4 {
namespace {

ffi::Error run(cudaStream_t stream, Buffer a, Buffer scale, Result codes, Result block_scales,
               Result row_scales, bool transposed, bool mse) {
  NVFP4_RETURN_IF_ERROR(check_rank("a", a, 3));
  const auto shape = a.dimensions();
  QuantizeProblem p{};
  p.batch = shape[0];
  p.n = shape[transposed ? 2 : 1];
  p.k = shape[transposed ? 1 : 2];
  NVFP4_RETURN_IF_ERROR(check_k(p.k));
  NVFP4_RETURN_IF_ERROR(check_float_buffer("a", a, {shape[0], shape[1], shape[2]}, &p.a_type));
  NVFP4_RETURN_IF_ERROR(check_buffer("scale", scale, ffi::F32, {p.batch, p.n}));
  NVFP4_RETURN_IF_ERROR(check_buffer("codes", *codes, ffi::U8, {p.batch, p.n, p.k / 2}));
  NVFP4_RETURN_IF_ERROR(
      check_buffer("block_scales", *block_scales, ffi::U8, {p.batch, p.n, codec::block_count(p.k)}));
  NVFP4_RETURN_IF_ERROR(check_buffer("the resulting scale", *row_scales, ffi::F32, {p.batch, p.n}));
  p.a = a.untyped_data();
  p.transposed = transposed;
  p.mse = mse;
  p.given_scales = data<float>(scale);
  p.codes = data<uint8_t>(*codes);
  p.block_scales = data<uint8_t>(*block_scales);
  p.row_scales = data<float>(*row_scales);
  return cuda_status("quantize", launch_quantize(p, stream));
}

NVFP4_HANDLER(quantize, run,
              bind_stream()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Ret<Buffer>()
                  .Ret<Buffer>()
                  .Ret<Buffer>()
                  .Attr<bool>("transposed")
                  .Attr<bool>("mse"),
              load_quantize);

}  // namespace
}  // namespace nvfp4
