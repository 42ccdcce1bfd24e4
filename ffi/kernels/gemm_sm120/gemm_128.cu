// The GEMM for bf16 and fp16 results, in tiles of 128 rows.
#include "kernels/gemm_sm120/gemm.cuh"

template struct nvfp4::sm120::Gemm<128, 2>;
