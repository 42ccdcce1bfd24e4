// The path for AVX2 with FMA. Each 128-bit half of a vector decodes one block, by byte shuffles.
#ifdef __x86_64__
#include <immintrin.h>

#define NVFP4_TARGET __attribute__((target("avx2,fma")))
#include "kernels/cpu/kernels.h"

namespace nvfp4::cpu {
namespace {

struct Avx2 {
  using Vector = __m256;

  static constexpr int kRegisters = 16;

  NVFP4_TARGET static __m256i load_halves(const uint8_t* low, const uint8_t* high) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_load_si128((const __m128i*)low)),
                                   _mm_load_si128((const __m128i*)high), 1);
  }

  NVFP4_TARGET static void decode(const uint8_t* codes, const uint8_t* scales, Vector (&w)[4]) {
    // Each half gets its block's eight low nibbles, and then its eight high ones.
    const __m256d both =
        _mm256_castsi256_pd(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)codes)));
    const __m256i twice = _mm256_castpd_si256(_mm256_permute_pd(both, 0b1100));
    const __m256i nibbles = _mm256_srlv_epi64(twice, _mm256_setr_epi64x(0, 4, 0, 4)) & _mm256_set1_epi8(15);

    const auto &first = kTables.bytes[scales[0]], &second = kTables.bytes[scales[1]];
    const __m256i low = _mm256_shuffle_epi8(load_halves(first.low, second.low), nibbles);
    const __m256i high = _mm256_shuffle_epi8(load_halves(first.high, second.high), nibbles);
    const __m256i pairs[] = {_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)};
    NVFP4_UNROLLED for (int i = 0; i < 2; ++i) {
      w[2 * i] = _mm256_castsi256_ps(_mm256_slli_epi32(pairs[i], 16));
      w[2 * i + 1] = _mm256_castsi256_ps(pairs[i] & _mm256_set1_epi32(0xFFFF0000));
    }
  }

  static constexpr int k_at(int i) {
    const int vector = i / 8, block = i / 4 % 2, lane = i % 4;
    return 16 * block + 4 * lane + 2 * (vector % 2) + vector / 2;
  }

  NVFP4_TARGET static Vector broadcast(float a) { return _mm256_set1_ps(a); }
  NVFP4_TARGET static Vector fma(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }

  NVFP4_TARGET static float sum(Vector v) {
    const __m128 four = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    const __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
  }
};

}  // namespace

const Path kAvx2 =
    make_path<Avx2>("avx2", [] { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); });

}  // namespace nvfp4::cpu
#endif
