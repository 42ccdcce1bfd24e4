// The path for AVX-512. A block's 16 possible values are one vector, which its codes permute.
#ifdef __x86_64__
// GCC 12 warns about the undefined vectors inside its own intrinsics.
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#define NVFP4_TARGET __attribute__((target("avx512f,avx2,fma")))
#include "kernels/cpu/kernels.h"

namespace nvfp4::cpu {
namespace {

struct Avx512 {
  using Vector = __m512;
  static constexpr int kRegisters = 32;

  NVFP4_TARGET static void decode(const uint8_t* codes, const uint8_t* scales, Vector (&w)[2]) {
    const __m512i shifts = _mm512_setr_epi32(0, 0, 4, 4, 8, 8, 12, 12, 16, 16, 20, 20, 24, 24, 28, 28);
    NVFP4_UNROLLED for (int block = 0; block < 2; ++block) {
      // The permutation ignores all but a lane's lowest four bits.
      const __m512i nibbles = _mm512_srlv_epi32(_mm512_set1_epi64(load<int64_t>(codes, block)), shifts);
      w[block] = _mm512_permutexvar_ps(nibbles, _mm512_load_ps(kTables.values[scales[block]]));
    }
  }

  static constexpr int k_at(int i) { return i / 16 * 16 + i % 2 * 8 + i % 16 / 2; }

  NVFP4_TARGET static Vector broadcast(float a) { return _mm512_set1_ps(a); }
  NVFP4_TARGET static Vector fma(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }
  NVFP4_TARGET static float sum(Vector v) { return _mm512_reduce_add_ps(v); }
};

}  // namespace

const Path kAvx512 = make_path<Avx512>("avx512", [] { return bool(__builtin_cpu_supports("avx512f")); });

}  // namespace nvfp4::cpu
#endif
