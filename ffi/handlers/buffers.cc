#include "handlers/buffers.h"

#include <algorithm>
#include <sstream>
#include <utility>

namespace nvfp4 {
namespace {

template <typename Shape>
std::string describe(ffi::DataType type, const Shape& shape) {
  std::ostringstream text;
  text << type << "[";
  const char* separator = "";
  for (int64_t size : shape) text << std::exchange(separator, ", ") << size;
  text << "]";
  return text.str();
}

ffi::Error refuse(const char* name, const Buffer& buffer, const std::string& needed) {
  return invalid_argument(std::string(name) + " is " + describe(buffer.element_type(), buffer.dimensions()) +
                          " but must be " + needed);
}

}  // namespace

ffi::Error check_rank(const char* name, const Buffer& buffer, size_t rank) {
  if (buffer.dimensions().size() == rank && buffer.element_count() > 0) return ffi::Error::Success();
  return refuse(name, buffer, "of rank " + std::to_string(rank) + " and not empty");
}

ffi::Error check_k(int64_t k) {
  if (k % 2 == 0 && k <= kMaxK) return ffi::Error::Success();
  return invalid_argument("K is " + std::to_string(k) + " but must be even and at most " +
                          std::to_string(kMaxK));
}

ffi::Error check_buffer(const char* name, const Buffer& buffer, ffi::DataType type, const Dimensions& shape) {
  const auto given = buffer.dimensions();
  if (buffer.element_type() == type && std::equal(given.begin(), given.end(), shape.begin(), shape.end())) {
    return ffi::Error::Success();
  }
  return refuse(name, buffer, describe(type, shape));
}

ffi::Error check_float_buffer(const char* name, const Buffer& buffer, const Dimensions& shape, DType* type) {
  switch (buffer.element_type()) {
    case ffi::BF16:
      *type = DType::kBF16;
      break;
    case ffi::F16:
      *type = DType::kF16;
      break;
    case ffi::F32:
      *type = DType::kF32;
      break;
    default:
      return refuse(name, buffer, "BF16, F16 or F32");
  }
  return check_buffer(name, buffer, buffer.element_type(), shape);
}

ffi::Error check_weight(const Buffer& codes, const Buffer& block_scales, const Buffer& scale_bits,
                        const Dimensions& rows, int64_t k) {
  NVFP4_RETURN_IF_ERROR(check_k(k));
  NVFP4_RETURN_IF_ERROR(check_buffer("codes", codes, ffi::U8, rows.with_axis(k / 2)));
  NVFP4_RETURN_IF_ERROR(check_buffer("block_scales", block_scales, ffi::U8, rows.with_axis(ceil_div(k, 16))));
  return check_buffer("scale_bits", scale_bits, ffi::U32, rows);
}

std::optional<Buffer> OptionalOperands::take(const char* name) {
  const auto position = all_taken() ? std::nullopt : find_integer(attributes_, name);
  if (!position) return std::nullopt;
  const auto buffer = buffers_.get<Buffer>(*position);
  if (buffer.has_error()) return std::nullopt;
  ++taken_;
  return *buffer;
}

ffi::Error OptionalOperands::check_all_taken() const {
  if (all_taken()) return ffi::Error::Success();
  return invalid_argument("the call has an optional operand that this handler does not take");
}

ffi::Error OptionalOperands::take_floats(const char* name, const Dimensions& shape,
                                         OptionalOperand* operand) {
  const auto buffer = take(name);
  if (!buffer) return ffi::Error::Success();
  operand->data = buffer->untyped_data();
  return check_float_buffer(name, *buffer, shape, &operand->type);
}

ffi::Error parse_epilogue(const Buffer& scale_bits, OptionalOperands* optional, const Buffer& y, int64_t m,
                          const Dimensions& rows, Epilogue* epilogue) {
  NVFP4_RETURN_IF_ERROR(check_buffer("scale_bits", scale_bits, ffi::U32, rows));
  NVFP4_RETURN_IF_ERROR(check_float_buffer("the result", y, {m, rows.back()}, &epilogue->y_type));
  epilogue->row_scales = data<float>(scale_bits);
  epilogue->y = y.untyped_data();
  return optional->take_floats("bias", rows, &epilogue->bias);
}

}  // namespace nvfp4
