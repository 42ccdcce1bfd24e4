#include "handlers/w8a16.h"

#include "kernels/common/tensor_core.h"

namespace nvfp4 {
namespace {

constexpr int64_t kMaxM = 1 << 18, kMaxN = 1 << 30;

ffi::Error run(cudaStream_t stream, int32_t, Buffer x, Buffer values, Buffer scale_bits,
               ffi::RemainingArgs others, Result y, ffi::Dictionary attributes) {
  W8A16Problem p;
  NVFP4_RETURN_IF_ERROR(parse_w8a16(x, values, scale_bits, {others, attributes}, *y, &p));
  return cuda_status("w8a16", launch_w8a16(p, stream));
}

NVFP4_HANDLER(w8a16, run, bind_w8a16(), load_w8a16);

}  //  namespace

ffi::Error parse_w8a16(const Buffer& x, const Buffer& values, const Buffer& scale_bits,
                       OptionalOperands optional, const Buffer& y, W8A16Problem* problem) {
  const auto group_sizes = optional.take("group_sizes");
  const auto residual = group_sizes ? std::nullopt : optional.take("residual");
  NVFP4_RETURN_IF_ERROR(optional.check_all_taken());
  NVFP4_RETURN_IF_ERROR(check_rank("x", x, 2));
  NVFP4_RETURN_IF_ERROR(check_rank("scale_bits", scale_bits, group_sizes ? 3 : 2));
  const auto scales = scale_bits.dimensions();
  const int64_t m = x.dimensions()[0], k = x.dimensions()[1], n = scales[scales.size() - 2];
  const int64_t groups = group_sizes ? scales[0] : 0;

  W8A16Problem& p = *problem = {};
  MatmulProblem& product = p.product;
  NVFP4_RETURN_IF_ERROR(check_k(k));
  NVFP4_RETURN_IF_ERROR(check_float_buffer("x", x, {m, k}, &product.x_type));
  if (product.x_type == DType::kF32 || m > kMaxM || n > kMaxN || groups > kMaxGroups || k % kW8A16StepK) {
    return invalid_argument(
        "w8a16 takes 16-bit x, K in multiples of 16, M up to 2^18, N up to 2^30 and up to 1,024 groups");
  }
  const Dimensions rows = groups ? Dimensions{groups, n} : Dimensions{n};
  p.scale_columns = scales.back() == 1 ? 1 : ceil_div(k, kW8A16ChunkK);
  NVFP4_RETURN_IF_ERROR(check_buffer("values", values, ffi::U8, rows.with_axis(k)));
  NVFP4_RETURN_IF_ERROR(check_buffer("scale_bits", scale_bits, ffi::U32, rows.with_axis(p.scale_columns)));
  NVFP4_RETURN_IF_ERROR(check_buffer("the result", y, x.element_type(), {m, n}));
  if (group_sizes) NVFP4_RETURN_IF_ERROR(check_buffer("group_sizes", *group_sizes, ffi::S32, {groups}));
  if (residual) NVFP4_RETURN_IF_ERROR(check_buffer("residual", *residual, x.element_type(), {m, n}));

  product.m = m, product.n = n, product.k = k, product.groups = groups;
  product.x = x.untyped_data();
  product.group_sizes = group_sizes ? data<int32_t>(*group_sizes) : nullptr;
  product.epilogue.y = y.untyped_data(), product.epilogue.y_type = product.x_type;
  p.residual = residual ? residual->untyped_data() : nullptr;
  p.values = data<uint8_t>(values);
  p.scales = data<float>(scale_bits);
  return ffi::Error::Success();
}

}  // namespace nvfp4
