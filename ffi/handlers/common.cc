#include "handlers/common.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <sstream>
#include <vector>

namespace nvfp4 {
namespace {

template <typename Dimensions>
std::string describe(ffi::DataType type, const Dimensions& shape) {
  std::ostringstream text;
  text << type << "[";
  const char* separator = "";
  for (int64_t size : shape) text << std::exchange(separator, ", ") << size;
  text << "]";
  return text.str();
}

ffi::Error refuse(const char* name, const Buffer& buffer, const std::string& needed) {
  return ffi::Error::InvalidArgument(std::string("jax_nvfp4: ") + name + " is " +
                                     describe(buffer.element_type(), buffer.dimensions()) + " but must be " +
                                     needed);
}

template <typename Dimensions>
ffi::Error check_exactly(const char* name, const Buffer& buffer, ffi::DataType type,
                         const Dimensions& shape) {
  const auto given = buffer.dimensions();
  if (buffer.element_type() != type || !std::equal(given.begin(), given.end(), shape.begin(), shape.end())) {
    return refuse(name, buffer, describe(type, shape));
  }
  if (reinterpret_cast<uintptr_t>(buffer.untyped_data()) % 16) return refuse(name, buffer, "16-byte aligned");
  return ffi::Error::Success();
}

ffi::Error parse_x(const Buffer& x, Float32 float32, MatmulProblem* p) {
  const bool terms = float32 == Float32::kAsTerms && x.dimensions().size() == 3;
  NVFP4_RETURN_IF_ERROR(check_rank("x", x, terms ? 3 : 2));
  p->m = x.dimensions().front();
  p->k = x.dimensions().back();
  if (terms) {
    p->x_type = DType::kF32;
    return check_buffer("x", x, ffi::BF16, {p->m, 2, p->k});
  }
  if (float32 == Float32::kAsTerms && x.element_type() == ffi::F32) return refuse("x", x, "BF16 or F16");
  return check_float_buffer("x", x, {p->m, p->k}, &p->x_type);
}

// What dense and grouped products have in common. `rows` is as for check_weight, and ends in n.
ffi::Error parse_product(const Buffer& x, const Buffer& codes, const Buffer& block_scales,
                         const Buffer& scale_bits, Shape rows, const Buffer& y, MatmulProblem* problem,
                         Float32 float32) {
  MatmulProblem& p = *problem = {};
  p.n = *std::rbegin(rows);
  NVFP4_RETURN_IF_ERROR(parse_x(x, float32, problem));
  NVFP4_RETURN_IF_ERROR(check_weight(codes, block_scales, scale_bits, rows, p.k));
  NVFP4_RETURN_IF_ERROR(check_float_buffer("the result", y, {p.m, p.n}, &p.y_type));
  p.x = x.untyped_data();
  p.codes = static_cast<const uint8_t*>(codes.untyped_data());
  p.block_scales = static_cast<const uint8_t*>(block_scales.untyped_data());
  p.row_scales = static_cast<const float*>(scale_bits.untyped_data());
  p.y = y.untyped_data();
  return ffi::Error::Success();
}

}  // namespace

ffi::Error check_rank(const char* name, const Buffer& buffer, size_t rank) {
  if (buffer.dimensions().size() == rank && buffer.element_count() > 0) return ffi::Error::Success();
  return refuse(name, buffer, "of rank " + std::to_string(rank) + " and not empty");
}

ffi::Error check_k(int64_t k) {
  if (k % 2 == 0 && k <= kMaxK) return ffi::Error::Success();
  return ffi::Error::InvalidArgument("jax_nvfp4: K is " + std::to_string(k) +
                                     " but must be even and at most " + std::to_string(kMaxK));
}

ffi::Error check_buffer(const char* name, const Buffer& buffer, ffi::DataType type, Shape shape) {
  return check_exactly(name, buffer, type, shape);
}

ffi::Error check_float_buffer(const char* name, const Buffer& buffer, Shape shape, DType* type) {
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
  return check_exactly(name, buffer, buffer.element_type(), shape);
}

ffi::Error check_weight(const Buffer& codes, const Buffer& block_scales, const Buffer& scale_bits, Shape rows,
                        int64_t k) {
  NVFP4_RETURN_IF_ERROR(check_k(k));
  std::vector<int64_t> shape(rows);
  shape.push_back(k / 2);
  NVFP4_RETURN_IF_ERROR(check_exactly("codes", codes, ffi::U8, shape));
  shape.back() = (k + 15) / 16;
  NVFP4_RETURN_IF_ERROR(check_exactly("block_scales", block_scales, ffi::U8, shape));
  return check_exactly("scale_bits", scale_bits, ffi::U32, rows);
}

ffi::Error parse_optional(const char* name, ffi::RemainingArgs arguments, std::optional<Buffer>* buffer) {
  if (arguments.empty()) return ffi::Error::Success();
  const auto first = arguments.get<Buffer>(0);
  if (arguments.size() > 1 || first.has_error()) {
    return ffi::Error::InvalidArgument(std::string("jax_nvfp4: a call takes at most one ") + name);
  }
  *buffer = *first;
  return ffi::Error::Success();
}

ffi::Error parse_matmul(const Buffer& x, const Buffer& codes, const Buffer& block_scales,
                        const Buffer& scale_bits, ffi::RemainingArgs bias, const Buffer& y,
                        MatmulProblem* problem, Float32 float32) {
  NVFP4_RETURN_IF_ERROR(check_rank("codes", codes, 2));
  const int64_t n = codes.dimensions()[0];
  NVFP4_RETURN_IF_ERROR(parse_product(x, codes, block_scales, scale_bits, {n}, y, problem, float32));
  std::optional<Buffer> buffer;
  NVFP4_RETURN_IF_ERROR(parse_optional("bias", bias, &buffer));
  if (!buffer) return ffi::Error::Success();
  problem->bias = buffer->untyped_data();
  return check_float_buffer("bias", *buffer, {n}, &problem->bias_type);
}

ffi::Error parse_ragged_dot(const Buffer& x, const Buffer& codes, const Buffer& block_scales,
                            const Buffer& scale_bits, const Buffer& group_sizes, const Buffer& y,
                            MatmulProblem* problem, Float32 float32) {
  NVFP4_RETURN_IF_ERROR(check_rank("codes", codes, 3));
  const int64_t groups = codes.dimensions()[0], n = codes.dimensions()[1];
  if (groups > INT32_MAX) return refuse("codes", codes, "a stack of fewer than 2^31 matrices");
  NVFP4_RETURN_IF_ERROR(parse_product(x, codes, block_scales, scale_bits, {groups, n}, y, problem, float32));
  problem->group_sizes = static_cast<const int32_t*>(group_sizes.untyped_data());
  problem->groups = static_cast<int>(groups);
  return check_buffer("group_sizes", group_sizes, ffi::S32, {groups});
}

ffi::Error cuda_status(const char* kernel, cudaError_t status) {
  if (status == cudaSuccess) return ffi::Error::Success();
  return ffi::Error::Internal(std::string("jax_nvfp4: ") + kernel + " failed: " + cudaGetErrorString(status));
}

ffi::Error device_attributes(int32_t ordinal, Target* attributes) {
  static std::mutex mutex;
  static std::map<int32_t, Target> known;
  const std::lock_guard lock(mutex);
  if (!known.count(ordinal)) {
    const auto ask = [&](cudaDeviceAttr attribute, int* value) {
      return cuda_status("the device query", cudaDeviceGetAttribute(value, attribute, ordinal));
    };
    int major, minor, sm_count, shared_memory;
    NVFP4_RETURN_IF_ERROR(ask(cudaDevAttrComputeCapabilityMajor, &major));
    NVFP4_RETURN_IF_ERROR(ask(cudaDevAttrComputeCapabilityMinor, &minor));
    NVFP4_RETURN_IF_ERROR(ask(cudaDevAttrMultiProcessorCount, &sm_count));
    NVFP4_RETURN_IF_ERROR(ask(cudaDevAttrMaxSharedMemoryPerBlockOptin, &shared_memory));
    known[ordinal] = {10 * major + minor, sm_count, shared_memory};
  }
  *attributes = known[ordinal];
  return ffi::Error::Success();
}

}  // namespace nvfp4
