// Code x block scale, for every scale byte and code.
//
// The product has at most six significant bits, so it is exact in bfloat16. A block's scale therefore only
// picks the table that its codes index, and decoding takes no arithmetic.
#pragma once

#include <cstdint>

namespace nvfp4::cpu {

struct alignas(64) Tables {
  Tables();

  // The two bytes of each value as bfloat16, for byte shuffles.
  struct {
    uint8_t low[16], high[16];
  } bytes[256];
  float values[256][16];
};

extern const Tables kTables;

}  // namespace nvfp4::cpu
