// The kernels' codec built for the host, so that its bytes can be tested without a GPU.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>

#include "kernels/codec/block.h"
#include "registry.h"

namespace nvfp4 {
namespace {

namespace nb = nanobind;
using namespace codec;

template <typename T, Py_ssize_t... kShape>
using Array = nb::ndarray<T, nb::shape<kShape...>, nb::c_contig, nb::device::cpu>;

template <typename... Arrays>
size_t common_length(const Arrays&... arrays) {
  const size_t length = std::max({arrays.shape(0)...});
  if (((arrays.shape(0) != length) || ...)) throw nb::value_error("every array needs one entry a block");
  return length;
}

void quantize_blocks(Array<const float, -1, kBlockSize> values, Array<const float, -1> row_scales, bool mse,
                     float limit, Array<uint64_t, -1> codes, Array<uint8_t, -1> block_scales) {
  for (size_t b = 0, end = common_length(values, row_scales, codes, block_scales); b < end; ++b) {
    float x[kBlockSize];
    std::copy_n(&values(b, 0), kBlockSize, x);
    const Block block = (mse ? quantize_block<true> : quantize_block<false>)(x, row_scales(b), limit);
    codes(b) = block.codes;
    block_scales(b) = block.scale;
  }
}

void dequantize_blocks(Array<const uint64_t, -1> codes, Array<const uint8_t, -1> block_scales,
                       Array<const float, -1> row_scales, Array<float, -1, kBlockSize> values) {
  for (size_t b = 0, end = common_length(values, row_scales, codes, block_scales); b < end; ++b) {
    const float step = decode_scale(block_scales(b)) * row_scales(b);
    for (int i = 0; i < kBlockSize; ++i) values(b, i) = decode_value(codes(b) >> i / 8 * 32, i % 8) * step;
  }
}

const Binding kBinding([](nb::module_& m) {
  m.def("quantize_blocks", quantize_blocks, nb::arg("values"), nb::arg("row_scales"), nb::arg("mse"),
        nb::arg("limit"), nb::arg("codes").noconvert(), nb::arg("block_scales").noconvert());
  m.def("dequantize_blocks", dequantize_blocks, nb::arg("codes"), nb::arg("block_scales"),
        nb::arg("row_scales"), nb::arg("values").noconvert());
});

}  // namespace
}  // namespace nvfp4
