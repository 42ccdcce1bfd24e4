// The FP8 product. It is a matmul handler with two more results, which come first: scratch memory for the
// quantized x and for its scales. The optional `input_scale`, float32 [M], replaces the rows' own scales.
#include "kernels/fp8_sm90/fp8.h"

#include "handlers/matmul.h"
#include "kernels/mma_sm80/combine.h"

namespace nvfp4 {
namespace {

ffi::Error run(cudaStream_t stream, int32_t ordinal, Buffer x, Buffer codes, Buffer block_scales,
               Buffer scale_bits, ffi::RemainingArgs further, Result values, Result scales,
               ffi::RemainingRets results, ffi::Dictionary attributes) {
  OptionalOperands optional(further, attributes);
  const auto given = optional.take("input_scale");
  MatmulProblem problem;
  NVFP4_RETURN_IF_ERROR(
      parse_matmul(x, codes, block_scales, scale_bits, optional, results, attributes, kEveryForm, &problem));
  if (problem.x_is_split) return cannot_run("fp8", "x must not be split");
  NVFP4_RETURN_IF_ERROR(check_buffer("the quantized x", *values, ffi::U8, {problem.m, problem.k}));
  NVFP4_RETURN_IF_ERROR(check_buffer("the scales of x", *scales, ffi::F32, {problem.m}));
  if (given) NVFP4_RETURN_IF_ERROR(check_buffer("input_scale", *given, ffi::F32, {problem.m}));
  const Fp8Rows rows = {data<uint8_t>(*values), data<float>(*scales), given ? data<float>(*given) : nullptr};
  // XLA puts a result inside another buffer only if the program uses it, and ours never use these.
  if (!is_aligned(rows.values, 16) || !is_aligned(rows.scales, 4))
    return cannot_run("fp8", "its scratch memory is not aligned");

  Device device;
  NVFP4_RETURN_IF_ERROR(describe_device(ordinal, &device));
  Fp8Tiling tiling;
  NVFP4_RETURN_IF_ERROR(parse_tiling_for("fp8", problem, attributes, device, &tiling));
  NVFP4_RETURN_IF_ERROR(cuda_status("fp8 quantize", launch_fp8_quantize(problem, rows, stream)));
  NVFP4_RETURN_IF_ERROR(cuda_status("fp8", launch_fp8(problem, rows, tiling, stream)));
  return cuda_status("the weighted sum", launch_combine(problem, device.capability, stream));
}

NVFP4_HANDLER(fp8, run,
              bind_stream()
                  .Ctx<ffi::DeviceOrdinal>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .RemainingArgs()
                  .Ret<Buffer>()
                  .Ret<Buffer>()
                  .RemainingRets()
                  .Attrs(),
              load_fp8_quantize, load_fp8, load_combine);

}  // namespace
}  // namespace nvfp4
