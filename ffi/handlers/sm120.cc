// The three custom calls of the SM120 path: quantize activations, swizzle scales, multiply.
#include <optional>

#include "handlers/common.h"
#include "kernels/gemm_sm120.h"
#include "kernels/plan_sm120.h"
#include "kernels/swizzle_sm120.h"

namespace nvfp4::sm120 {
namespace {

ffi::Error refuse(const std::string& why) { return ffi::Error::InvalidArgument("jax_nvfp4: sm120 " + why); }

template <typename T>
T* data(const Buffer& buffer) {
  return static_cast<T*>(buffer.untyped_data());
}

// The swizzled scales of a [rows, 16 * blocks] matrix. CUTLASS indexes them, and both sizes, in 32 bits.
ffi::Error check_swizzled(const char* name, const Buffer& buffer, int64_t rows, int64_t blocks) {
  NVFP4_RETURN_IF_ERROR(check_k(16 * blocks));
  const int64_t width = padded_blocks(static_cast<int>(blocks));
  if (padded_rows(rows) > INT32_MAX / width) {
    return refuse("takes fewer than 2^31 block scales an operand, but got " + std::to_string(rows) + " x " +
                  std::to_string(blocks));
  }
  return check_buffer(name, buffer, ffi::U8, {padded_rows(rows), width});
}

ffi::Error parse_operand(const Buffer& codes, const Buffer& swizzled, const Buffer& scale_bits, int64_t rows,
                         int64_t k, Operand* operand) {
  if (k % 32) return refuse("needs K to be a multiple of 32, but it is " + std::to_string(k));
  NVFP4_RETURN_IF_ERROR(check_buffer("codes", codes, ffi::U8, {rows, k / 2}));
  NVFP4_RETURN_IF_ERROR(check_swizzled("swizzled_scales", swizzled, rows, k / 16));
  *operand = {data<uint8_t>(codes), data<uint8_t>(swizzled), data<float>(scale_bits)};
  return check_buffer("scale_bits", scale_bits, ffi::U32, {rows});
}

ffi::Error run_swizzle(cudaStream_t stream, Buffer scales, Result swizzled) {
  NVFP4_RETURN_IF_ERROR(check_rank("block_scales", scales, 2));
  const int64_t rows = scales.dimensions()[0], blocks = scales.dimensions()[1];
  NVFP4_RETURN_IF_ERROR(check_buffer("block_scales", scales, ffi::U8, {rows, blocks}));
  NVFP4_RETURN_IF_ERROR(check_swizzled("the result", *swizzled, rows, blocks));
  return cuda_status("the SM120 swizzle",
                     swizzle(data<uint8_t>(scales), rows, blocks, data<uint8_t>(*swizzled), stream));
}

ffi::Error run_quantize(cudaStream_t stream, Buffer x, ffi::RemainingArgs rest, Result codes, Result swizzled,
                        Result scale_bits) {
  NVFP4_RETURN_IF_ERROR(check_rank("x", x, 2));
  const int64_t m = x.dimensions()[0], k = x.dimensions()[1];
  QuantizeRowsProblem p{};
  Operand checked;
  NVFP4_RETURN_IF_ERROR(check_float_buffer("x", x, {m, k}, &p.x_type));
  NVFP4_RETURN_IF_ERROR(parse_operand(*codes, *swizzled, *scale_bits, m, k, &checked));
  std::optional<Buffer> given;
  NVFP4_RETURN_IF_ERROR(parse_optional("input_scale", rest, &given));
  if (given) {
    p.given_scales = data<float>(*given);
    p.given_stride = given->element_count() > 1;
    NVFP4_RETURN_IF_ERROR(check_buffer("input_scale", *given, ffi::F32, {p.given_stride ? m : 1}));
  }
  p.m = m;
  p.k = k;
  p.x = x.untyped_data();
  p.codes = data<uint8_t>(*codes);
  p.swizzled = data<uint8_t>(*swizzled);
  p.row_scales = data<float>(*scale_bits);
  return cuda_status("the SM120 activation quantizer", quantize_rows(p, stream));
}

// `tile_m` is 128 or 256, or 0 to choose.
ffi::Error run_gemm(cudaStream_t stream, int32_t ordinal, Buffer x_codes, Buffer x_swizzled,
                    Buffer x_scale_bits, Buffer w_codes, Buffer w_swizzled, Buffer w_scale_bits,
                    ffi::RemainingArgs rest, Result y, int32_t tile_m) {
  NVFP4_RETURN_IF_ERROR(check_rank("the codes of x", x_codes, 2));
  NVFP4_RETURN_IF_ERROR(check_rank("the codes of w", w_codes, 2));
  const int64_t m = x_codes.dimensions()[0], n = w_codes.dimensions()[0], k = 2 * w_codes.dimensions()[1];
  if (n % 8) return refuse("needs N to be a multiple of 8, but it is " + std::to_string(n));
  GemmProblem p{};
  NVFP4_RETURN_IF_ERROR(parse_operand(x_codes, x_swizzled, x_scale_bits, m, k, &p.x));
  NVFP4_RETURN_IF_ERROR(parse_operand(w_codes, w_swizzled, w_scale_bits, n, k, &p.w));
  NVFP4_RETURN_IF_ERROR(check_float_buffer("the result", *y, {m, n}, &p.y_type));
  std::optional<Buffer> bias;
  NVFP4_RETURN_IF_ERROR(parse_optional("bias", rest, &bias));
  if (bias) {
    NVFP4_RETURN_IF_ERROR(check_float_buffer("bias", *bias, {n}, &p.bias_type));
    p.bias = bias->untyped_data();
  }
  p.m = m;
  p.n = n;
  p.k = k;
  p.y = y->untyped_data();

  Target device;
  NVFP4_RETURN_IF_ERROR(device_attributes(ordinal, &device));
  const int result_bytes = size_of(p.y_type);
  if (tile_m == 0) tile_m = choose_tile_m(p.m, p.n, result_bytes, device.sm_count);
  if (tile_m != 128 && (tile_m != 256 || result_bytes != 2)) {
    return refuse("has no tile of " + std::to_string(tile_m) + " rows for this type of result");
  }
  const auto launch = result_bytes == 4 ? Gemm<128, 4>::launch
                      : tile_m == 128   ? Gemm<128, 2>::launch
                                        : Gemm<256, 2>::launch;
  return cuda_status("the SM120 GEMM", launch(p, {device.sm_count, choose_band(p.m, p.n, tile_m)}, stream));
}

NVFP4_HANDLER(sm120_swizzle, run_swizzle, bind_stream().Arg<Buffer>().Ret<Buffer>());
NVFP4_HANDLER(sm120_quantize, run_quantize,
              bind_stream().Arg<Buffer>().RemainingArgs().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>());
NVFP4_HANDLER(sm120_gemm, run_gemm,
              bind_stream()
                  .Ctx<ffi::DeviceOrdinal>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .RemainingArgs()
                  .Ret<Buffer>()
                  .Attr<int32_t>("tile_m"));

}  // namespace
}  // namespace nvfp4::sm120
