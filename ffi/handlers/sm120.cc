// The three custom calls of the SM120 path: quantize activations, swizzle scales, multiply.
#include "handlers/buffers.h"
#include "handlers/handler.h"
#include "kernels/gemm_sm120/gemm.h"
#include "kernels/gemm_sm120/swizzle.h"

namespace nvfp4::sm120 {
namespace {

ffi::Error refuse(const std::string& why) { return invalid_argument("sm120 " + why); }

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

ffi::Error check_packed(const Buffer& codes, const Buffer& swizzled, const Buffer& scale_bits, int64_t rows,
                        int64_t k) {
  if (k % 32) return refuse("needs K to be a multiple of 32, but it is " + std::to_string(k));
  NVFP4_RETURN_IF_ERROR(check_buffer("codes", codes, ffi::U8, {rows, k / 2}));
  NVFP4_RETURN_IF_ERROR(check_swizzled("swizzled_scales", swizzled, rows, k / 16));
  return check_buffer("scale_bits", scale_bits, ffi::U32, {rows});
}

ffi::Error run_swizzle(cudaStream_t stream, Buffer scales, Result swizzled) {
  NVFP4_RETURN_IF_ERROR(check_rank("block_scales", scales, 2));
  const int64_t rows = scales.dimensions()[0], blocks = scales.dimensions()[1];
  NVFP4_RETURN_IF_ERROR(check_buffer("block_scales", scales, ffi::U8, {rows, blocks}));
  NVFP4_RETURN_IF_ERROR(check_swizzled("the result", *swizzled, rows, blocks));
  return cuda_status("the SM120 swizzle",
                     launch_swizzle(data<uint8_t>(scales), rows, blocks, data<uint8_t>(*swizzled), stream));
}

ffi::Error run_quantize(cudaStream_t stream, Buffer x, ffi::RemainingArgs rest, Result codes, Result swizzled,
                        Result scale_bits, ffi::Dictionary attributes) {
  NVFP4_RETURN_IF_ERROR(check_rank("x", x, 2));
  const int64_t m = x.dimensions()[0], k = x.dimensions()[1];
  QuantizeRowsProblem p{};
  NVFP4_RETURN_IF_ERROR(check_float_buffer("x", x, {m, k}, &p.x_type));
  NVFP4_RETURN_IF_ERROR(check_packed(*codes, *swizzled, *scale_bits, m, k));
  OptionalOperands optional(rest, attributes);
  if (const auto given = optional.take("input_scale")) {
    p.given_scales = data<float>(*given);
    p.given_stride = given->element_count() > 1;
    NVFP4_RETURN_IF_ERROR(check_buffer("input_scale", *given, ffi::F32, {p.given_stride ? m : 1}));
  }
  NVFP4_RETURN_IF_ERROR(optional.check_all_taken());
  p.m = m;
  p.k = k;
  p.x = x.untyped_data();
  p.codes = data<uint8_t>(*codes);
  p.swizzled = data<uint8_t>(*swizzled);
  p.row_scales = data<float>(*scale_bits);
  return cuda_status("the SM120 activation quantizer", launch_quantize_rows(p, stream));
}

ffi::Error check_tiling(const GemmTiling& tiling, int result_bytes) {
  if (tiling.tile_m != 128 && (tiling.tile_m != 256 || result_bytes != 2)) {
    return refuse("has no tile of " + std::to_string(tiling.tile_m) + " rows for this type of result");
  }
  const bool valid = tiling.blocks > 0 && tiling.band > 0 && 8 % tiling.band == 0;
  return valid ? ffi::Error::Success() : refuse("needs some blocks, and a band of 1, 2, 4 or 8");
}

ffi::Error run_gemm(cudaStream_t stream, Buffer x_codes, Buffer x_swizzled, Buffer x_scale_bits,
                    Buffer w_codes, Buffer w_swizzled, Buffer w_scale_bits, ffi::RemainingArgs rest, Result y,
                    ffi::Dictionary attributes) {
  NVFP4_RETURN_IF_ERROR(check_rank("the codes of x", x_codes, 2));
  NVFP4_RETURN_IF_ERROR(check_rank("the codes of w", w_codes, 2));
  const int64_t m = x_codes.dimensions()[0], n = w_codes.dimensions()[0], k = 2 * w_codes.dimensions()[1];
  if (n % 8) return refuse("needs N to be a multiple of 8, but it is " + std::to_string(n));
  NVFP4_RETURN_IF_ERROR(check_packed(x_codes, x_swizzled, x_scale_bits, m, k));
  NVFP4_RETURN_IF_ERROR(check_packed(w_codes, w_swizzled, w_scale_bits, n, k));
  GemmProblem p{};
  p.m = m;
  p.n = n;
  p.k = k;
  p.x = {data<uint8_t>(x_codes), data<uint8_t>(x_swizzled)};
  p.w = {data<uint8_t>(w_codes), data<uint8_t>(w_swizzled)};
  p.x_scales = data<float>(x_scale_bits);
  OptionalOperands optional(rest, attributes);
  NVFP4_RETURN_IF_ERROR(parse_epilogue(w_scale_bits, &optional, *y, m, {n}, &p.epilogue));
  NVFP4_RETURN_IF_ERROR(optional.check_all_taken());

  const int result_bytes = size_of(p.epilogue.y_type);
  GemmTiling tiling;
  NVFP4_RETURN_IF_ERROR(parse_tiling(attributes, &tiling));
  NVFP4_RETURN_IF_ERROR(check_tiling(tiling, result_bytes));
  if (!gemm_can_address(p)) return cuda_status("the unaligned SM120 GEMM", launch_unaligned_gemm(p, stream));
  const auto launch = result_bytes == 4      ? Gemm<128, 4>::launch
                      : tiling.tile_m == 128 ? Gemm<128, 2>::launch
                                             : Gemm<256, 2>::launch;
  return cuda_status("the SM120 GEMM", launch(p, tiling, stream));
}

NVFP4_HANDLER(sm120_swizzle, run_swizzle, bind_stream().Arg<Buffer>().Ret<Buffer>(), load_swizzle);
NVFP4_HANDLER(sm120_quantize, run_quantize,
              bind_stream().Arg<Buffer>().RemainingArgs().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>().Attrs(),
              load_quantize_rows);
NVFP4_HANDLER(sm120_gemm, run_gemm,
              bind_stream()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .RemainingArgs()
                  .Ret<Buffer>()
                  .Attrs(),
              Gemm<128, 2>::load, Gemm<256, 2>::load, Gemm<128, 4>::load, load_unaligned_gemm);

}  // namespace
}  // namespace nvfp4::sm120
