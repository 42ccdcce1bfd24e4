#include "kernels/cpu/tables.h"

#include <cmath>

#include "kernels/codec/block.h"
#include "kernels/cpu/elements.h"

namespace nvfp4::cpu {
namespace {

// The codec's own decoders pass through subnormals, which the thread that imports the module may flush.
float magnitude(int bits, int mantissa_bits, int bias) {
  const int one = 1 << mantissa_bits, exponent = bits >> mantissa_bits;
  return std::ldexp(float(exponent ? one + bits % one : 2 * bits), exponent - bias - mantissa_bits);
}

}  // namespace

Tables::Tables() {
  for (uint32_t byte = 0; byte < 256; ++byte) {
    const float scale = byte > codec::kLargestScaleByte ? NAN : magnitude(byte, 3, 7);
    for (int code = 0; code < 16; ++code) {
      values[byte][code] = (code & 8 ? -scale : scale) * magnitude(code & 7, 1, 1);
      const uint16_t bits = to_bfloat16(values[byte][code]);
      bytes[byte].low[code] = bits & 0xFF;
      bytes[byte].high[code] = bits >> 8;
    }
  }
}

const Tables kTables;

}  // namespace nvfp4::cpu
