// The GEMM for bf16 and fp16 results, in tiles of 256 rows.
#include "kernels/gemm_sm120/gemm.cuh"

template struct nvfp4::sm120::Gemm<256, 2>;
