// The handler of the transposed product.
//
//   operands     dy, codes, block_scales, row_scales
//   optional     group_sizes
//   attributes   the fields of the tiling
#include "kernels/transposed_sm90/transposed.h"

#include "handlers/matmul.h"

namespace nvfp4 {
namespace {

// A weight of rank 3 is a stack.
ffi::Error parse(const Buffer& dy, const Buffer& codes, const Buffer& block_scales, const Buffer& scale_bits,
                 OptionalOperands optional, const Buffer& dx, TransposedProblem* p) {
  const bool stacked = codes.dimensions().size() == 3;
  NVFP4_RETURN_IF_ERROR(check_rank("dy", dy, 2));
  NVFP4_RETURN_IF_ERROR(check_rank("codes", codes, stacked ? 3 : 2));
  const int64_t m = dy.dimensions()[0], n = dy.dimensions()[1], k = 2 * codes.dimensions().back();
  const int64_t groups = stacked ? codes.dimensions()[0] : 0;
  if (groups > INT32_MAX) return invalid_argument("a stack must have fewer than 2^31 matrices");
  *p = {m,
        n,
        k,
        dy.untyped_data(),
        data<uint8_t>(codes),
        data<uint8_t>(block_scales),
        data<float>(scale_bits),
        dx.untyped_data(),
        DType::kBF16,
        nullptr,
        int(groups)};

  NVFP4_RETURN_IF_ERROR(check_buffer("dy", dy, ffi::BF16, {m, n}));
  NVFP4_RETURN_IF_ERROR(
      check_weight(codes, block_scales, scale_bits, stacked ? Dimensions{groups, n} : Dimensions{n}, k));
  if (dx.element_type() == ffi::F32) p->dx_type = DType::kF32;
  NVFP4_RETURN_IF_ERROR(
      check_buffer("the result", dx, p->dx_type == DType::kF32 ? ffi::F32 : ffi::BF16, {m, k}));
  if (const auto sizes = stacked ? optional.take("group_sizes") : std::nullopt) {
    NVFP4_RETURN_IF_ERROR(check_buffer("group_sizes", *sizes, ffi::S32, {groups}));
    p->group_sizes = data<int32_t>(*sizes);
  } else if (stacked && m % groups) {
    return invalid_argument("equal groups must divide M");
  }
  return optional.check_all_taken();
}

ffi::Error run(cudaStream_t stream, int32_t ordinal, Buffer dy, Buffer codes, Buffer block_scales,
               Buffer scale_bits, ffi::RemainingArgs optional, Result dx, ffi::Dictionary attributes) {
  TransposedProblem p;
  NVFP4_RETURN_IF_ERROR(parse(dy, codes, block_scales, scale_bits, {optional, attributes}, *dx, &p));
  Device device;
  NVFP4_RETURN_IF_ERROR(describe_device(ordinal, &device));
  TransposedTiling tiling;
  NVFP4_RETURN_IF_ERROR(parse_tiling(attributes, &tiling));
  const ProblemShape shape = {p.m, p.n, p.k, p.groups, p.group_sizes != nullptr, DType::kBF16};
  if (auto cause = obstacle(shape, tiling, device); !cause.empty()) return cannot_run("transposed", cause);
  return cuda_status("transposed", launch_transposed(p, tiling, stream));
}

NVFP4_HANDLER(transposed, run,
              bind_stream()
                  .Ctx<ffi::DeviceOrdinal>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .Arg<Buffer>()
                  .RemainingArgs()
                  .Ret<Buffer>()
                  .Attrs(),
              load_transposed);

}  // namespace
}  // namespace nvfp4
