#include "handlers/matmul.h"

namespace nvfp4 {
namespace {

ffi::Error parse_x(const Buffer& x, MatmulProblem* p) {
  p->x_is_split = x.dimensions().size() == 3;
  NVFP4_RETURN_IF_ERROR(check_rank("x", x, p->x_is_split ? 3 : 2));
  p->m = x.dimensions().front();
  p->k = x.dimensions().back();
  p->x = x.untyped_data();
  if (!p->x_is_split) return check_float_buffer("x", x, {p->m, p->k}, &p->x_type);
  p->x_type = DType::kF32;
  return check_buffer("x", x, ffi::BF16, {p->m, 2, p->k});
}

ffi::Error parse_groups(int64_t groups, OptionalOperands* optional, MatmulProblem* p) {
  if (groups > INT32_MAX) return invalid_argument("a stack must have fewer than 2^31 matrices");
  p->groups = static_cast<int>(groups);
  if (const auto sizes = optional->take("group_sizes")) {
    p->group_sizes = data<int32_t>(*sizes);
    return check_buffer("group_sizes", *sizes, ffi::S32, {groups});
  }
  return p->m % groups ? invalid_argument("equal groups must divide M") : ffi::Error::Success();
}

}  // namespace

ffi::Error parse_matmul(const Buffer& x, const Buffer& codes, const Buffer& block_scales,
                        const Buffer& scale_bits, OptionalOperands optional, const Buffer& y,
                        MatmulProblem* problem) {
  MatmulProblem& p = *problem = {};
  NVFP4_RETURN_IF_ERROR(parse_x(x, problem));
  const bool stacked = codes.dimensions().size() == 3;
  NVFP4_RETURN_IF_ERROR(check_rank("codes", codes, stacked ? 3 : 2));
  const auto sizes = codes.dimensions();
  const Dimensions rows = stacked ? Dimensions{sizes[0], sizes[1]} : Dimensions{sizes[0]};
  NVFP4_RETURN_IF_ERROR(check_weight(codes, block_scales, scale_bits, rows, p.k));
  p.n = rows.back();
  p.codes = data<uint8_t>(codes);
  p.block_scales = data<uint8_t>(block_scales);
  if (stacked) NVFP4_RETURN_IF_ERROR(parse_groups(sizes[0], &optional, problem));
  NVFP4_RETURN_IF_ERROR(parse_epilogue(scale_bits, &optional, y, p.m, rows, &p.epilogue));
  return optional.check_all_taken();
}

}  // namespace nvfp4
