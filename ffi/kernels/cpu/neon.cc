// The path for 64-bit Arm, which always has NEON. A vector decodes one block, by byte lookups.
#ifdef __aarch64__
#include <arm_neon.h>

#define NVFP4_TARGET
#include "kernels/cpu/kernels.h"

namespace nvfp4::cpu {
namespace {

struct Neon {
  using Vector = float32x4_t;
  static constexpr int kRegisters = 32;

  static void decode(const uint8_t* codes, const uint8_t* scales, Vector (&w)[8]) {
    const uint8x16_t bytes = vld1q_u8(codes), even = vandq_u8(bytes, vdupq_n_u8(15)),
                     odd = vshrq_n_u8(bytes, 4);
    const uint8x16_t nibbles[] = {vzip1q_u8(even, odd), vzip2q_u8(even, odd)};
    NVFP4_UNROLLED for (int block = 0; block < 2; ++block) {
      const auto& table = kTables.bytes[scales[block]];
      const uint8x16_t low = vqtbl1q_u8(vld1q_u8(table.low), nibbles[block]);
      const uint8x16_t high = vqtbl1q_u8(vld1q_u8(table.high), nibbles[block]);
      const uint16x8_t halves[] = {vreinterpretq_u16_u8(vzip1q_u8(low, high)),
                                   vreinterpretq_u16_u8(vzip2q_u8(low, high))};
      NVFP4_UNROLLED for (int i = 0; i < 2; ++i) {
        w[4 * block + 2 * i] = vreinterpretq_f32_u16(vzip1q_u16(vdupq_n_u16(0), halves[i]));
        w[4 * block + 2 * i + 1] = vreinterpretq_f32_u16(vzip2q_u16(vdupq_n_u16(0), halves[i]));
      }
    }
  }

  static constexpr int k_at(int i) { return i; }

  static Vector broadcast(float a) { return vdupq_n_f32(a); }
  static Vector fma(Vector a, Vector b, Vector c) { return vfmaq_f32(c, a, b); }
  static float sum(Vector v) { return vaddvq_f32(v); }
};

}  // namespace

const Path kNeon = make_path<Neon>("neon", [] { return true; });

}  // namespace nvfp4::cpu
#endif
