#include "kernels/dequantize.h"

#include "handlers/common.h"

namespace nvfp4 {
namespace {

ffi::Error run(cudaStream_t stream, Buffer codes, Buffer block_scales, Buffer scale_bits, Result a) {
  NVFP4_RETURN_IF_ERROR(check_rank("codes", codes, 2));
  DequantizeProblem p{};
  p.n = codes.dimensions()[0];
  p.k = 2 * codes.dimensions()[1];
  NVFP4_RETURN_IF_ERROR(check_weight(codes, block_scales, scale_bits, {p.n}, p.k));
  NVFP4_RETURN_IF_ERROR(check_float_buffer("the result", *a, {p.n, p.k}, &p.a_type));
  p.codes = static_cast<const uint8_t*>(codes.untyped_data());
  p.block_scales = static_cast<const uint8_t*>(block_scales.untyped_data());
  p.row_scales = static_cast<const float*>(scale_bits.untyped_data());
  p.a = a->untyped_data();
  return cuda_status("dequantize", launch_dequantize(p, stream));
}

NVFP4_HANDLER(dequantize, run, bind_stream().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>());

}  // namespace
}  // namespace nvfp4
