// Reads a call of attention for one new token on a CPU.
#pragma once

#include "handlers/buffers.h"
#include "kernels/cpu/attention.h"

namespace nvfp4 {

// Checks the buffers, and describes them. The optional operands are k, v, q_gain and k_gain. With k and v,
// the two `caches` are results too, and the problem's caches are those, with the old entries in them.
ffi::Error parse_cpu_attention(const Buffer& q, const Buffer& keys, const Buffer& values,
                               const Buffer& positions, const Buffer& cos, const Buffer& sin,
                               OptionalOperands optional, const Buffer& out, ffi::RemainingRets caches,
                               const ffi::Dictionary& attributes, cpu::AttentionProblem* problem);

}  // namespace nvfp4
