// The path for any CPU: one table lookup for each weight, and whatever vectors the compiler has by default.
#define NVFP4_TARGET
#include "kernels/cpu/kernels.h"

namespace nvfp4::cpu {
namespace {

struct Portable {
  using Vector = float __attribute__((vector_size(16)));
  static constexpr int kRegisters = 16;

  static void decode(const uint8_t* codes, const uint8_t* scales, Vector (&w)[8]) {
    NVFP4_UNROLLED for (int i = 0; i < 8; ++i) {
      const float* values = kTables.values[scales[i / 4]];
      const unsigned first = codes[2 * i], second = codes[2 * i + 1];
      w[i] = Vector{values[first & 15], values[first >> 4], values[second & 15], values[second >> 4]};
    }
  }

  static constexpr int k_at(int i) { return i; }

  static Vector broadcast(float a) { return Vector{a, a, a, a}; }
  static Vector fma(Vector a, Vector b, Vector c) { return a * b + c; }
  static float sum(Vector v) { return (v[0] + v[2]) + (v[1] + v[3]); }
};

}  // namespace

const Path kPortable = make_path<Portable>("portable", [] { return true; });

}  // namespace nvfp4::cpu
