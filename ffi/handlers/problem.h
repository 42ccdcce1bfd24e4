// Reads a call of the kind that matmul.h describes into a MatmulProblem, for a GPU or a CPU.
#pragma once

#include "handlers/buffers.h"
#include "kernels/common/problem.h"

namespace nvfp4 {

// Checks the buffers, and describes them. A weight of rank 3 is a stack, and an x of rank 3 is split.
// Refuses a call that has a form outside `fusable`.
ffi::Error parse_matmul(const Buffer& x, const Buffer& codes, const Buffer& block_scales,
                        const Buffer& scale_bits, OptionalOperands optional, ffi::RemainingRets results,
                        const ffi::Dictionary& attributes, Forms fusable, MatmulProblem* problem);

// The same for a transposed product, dx [m, k] = dy [m, n] * w, where dy is the problem's x and dx its y.
ffi::Error parse_transposed(const Buffer& dy, const Buffer& codes, const Buffer& block_scales,
                            const Buffer& scale_bits, OptionalOperands optional, const Buffer& dx,
                            MatmulProblem* problem);

}  // namespace nvfp4
