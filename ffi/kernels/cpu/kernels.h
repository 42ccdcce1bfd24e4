// Compiles the kernels for one instruction set.
//
// The file that includes this defines NVFP4_TARGET, the attribute that enables its instructions, and an Isa:
//
//   Vector                    a vector of floats, of the compiler's own kind
//   kRegisters                how many of them the registers hold
//   decode(codes, scales, w)  the kStepK weights of one step, in the order that is quickest
//   k_at(i)                   which of them comes at position i
//   fma(a, b, c)              a * b + c
//   broadcast(a), sum(v)      a float in every lane, and the sum of the lanes
#pragma once

#include "kernels/cpu/attend.h"
#include "kernels/cpu/dense.h"
#include "kernels/cpu/matmul.h"
#include "kernels/cpu/tables.h"
#include "kernels/cpu/transposed.h"

namespace nvfp4::cpu {

template <class Isa>
constexpr Path make_path(const char* name, bool (*is_supported)()) {
  return {name,
          is_supported,
          {Matmul<Isa>::pack, Matmul<Isa>::multiply},
          {Transposed<Isa>::pack, Transposed<Isa>::multiply},
          attend<Isa>,
          multiply_dense<Isa>};
}

}  // namespace nvfp4::cpu
