// Checks of the buffers and attributes that XLA passes to a handler. A buffer may start at any byte.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "handlers/errors.h"
#include "kernels/common/epilogue.h"

namespace nvfp4 {

using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<ffi::AnyBuffer>;

// A shape of rank 3 at most. Under `scan` a handler runs at every step and the host sets the pace, so it
// keeps off the heap.
class Dimensions {
 public:
  Dimensions(std::initializer_list<int64_t> sizes) {
    for (int64_t size : sizes) sizes_.at(rank_++) = size;
  }

  // This shape with one more axis at its end.
  Dimensions with_axis(int64_t size) const {
    Dimensions longer = *this;
    longer.sizes_.at(longer.rank_++) = size;
    return longer;
  }

  const int64_t* begin() const { return sizes_.data(); }
  const int64_t* end() const { return begin() + rank_; }
  int64_t back() const { return end()[-1]; }

 private:
  std::array<int64_t, 3> sizes_ = {};
  size_t rank_ = 0;
};

// The longest K. Kernels index within a row in 32 bits, and across rows in 64.
constexpr int64_t kMaxK = int64_t{1} << 30;

template <typename T>
T* data(const Buffer& buffer) {
  return static_cast<T*>(buffer.untyped_data());
}

// A buffer of this rank, with no empty dimension.
ffi::Error check_rank(const char* name, const Buffer& buffer, size_t rank);

// An even K up to kMaxK.
ffi::Error check_k(int64_t k);

// A buffer of exactly this type and shape.
ffi::Error check_buffer(const char* name, const Buffer& buffer, ffi::DataType type, const Dimensions& shape);

// The same for a buffer that may be bfloat16, float16 or float32, and says which.
ffi::Error check_float_buffer(const char* name, const Buffer& buffer, const Dimensions& shape, DType* type);

// The three leaves of packed matrices with K = `k`, whose row scales are `rows`: {n} or {groups, n}.
ffi::Error check_weight(const Buffer& codes, const Buffer& block_scales, const Buffer& scale_bits,
                        const Dimensions& rows, int64_t k);

// The attribute of this name and type. With so few, a scan finds that one is absent faster than the
// dictionary's own search. The value is read by name, since by iterator XLA converts it to an integer.
template <class T>
std::optional<T> find_attribute(const ffi::Dictionary& attributes, std::string_view name) {
  for (auto entry = attributes.begin(); entry != attributes.end(); ++entry) {
    if (*entry == name && attributes.isa<T>(entry)) return *attributes.get<T>(name);
  }
  return std::nullopt;
}

inline std::optional<int32_t> find_integer(const ffi::Dictionary& attributes, std::string_view name) {
  return find_attribute<int32_t>(attributes, name);
}

// A call's optional operands, which follow the required ones. For each, an int32 attribute of its name gives
// its position among them.
class OptionalOperands {
 public:
  OptionalOperands(ffi::RemainingArgs buffers, ffi::Dictionary attributes)
      : buffers_(buffers), attributes_(attributes) {}

  // The operand of this name, if the call has it.
  std::optional<Buffer> take(const char* name);

  // Checks and describes a float operand of this name and shape, if the call has it.
  ffi::Error take_floats(const char* name, const Dimensions& shape, OptionalOperand* operand);

  bool all_taken() const { return taken_ == buffers_.size(); }

  // Fails if the call has an operand that was not taken, so that none is ever ignored.
  ffi::Error check_all_taken() const;

 private:
  const ffi::RemainingArgs buffers_;
  const ffi::Dictionary attributes_;
  size_t taken_ = 0;
};

// Checks and describes the epilogue of a result [m, n]. `rows` is as for check_weight, and ends in n.
ffi::Error parse_epilogue(const Buffer& scale_bits, OptionalOperands* optional, const Buffer& y, int64_t m,
                          const Dimensions& rows, Epilogue* epilogue);

// Reads each field of a tiling from the int32 attribute of its name.
template <class Tiling>
ffi::Error parse_tiling(const ffi::Dictionary& attributes, Tiling* tiling) {
  const char* missing = nullptr;
  tiling->for_each_field([&](const char* name, int& field) {
    const auto value = find_integer(attributes, name);
    value.has_value() ? void(field = *value) : void(missing = name);
  });
  return missing ? invalid_argument(std::string("the tiling lacks ") + missing) : ffi::Error::Success();
}

}  // namespace nvfp4
