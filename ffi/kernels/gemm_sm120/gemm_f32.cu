// The GEMM for float32 results, in tiles of 128 rows.
#include "kernels/gemm_sm120/gemm.cuh"

template struct nvfp4::sm120::Gemm<128, 4>;
