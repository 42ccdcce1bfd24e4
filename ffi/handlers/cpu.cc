// The module jax_nvfp4._cpu, with the handlers for a CPU. It needs no CUDA.
//
// The calls are `dense` and those of problem.h and cpu_attention.h. The attribute `path`, a position in
// PATHS, forces a vector path. Without it the machine that runs the program takes its fastest.
#include "kernels/cpu/cpu.h"

#include <nanobind/nanobind.h>

#include "handlers/cpu_attention.h"
#include "handlers/problem.h"

namespace nvfp4 {
namespace {

template <class Kernel, class Problem>
ffi::Error run(Kernel kernel, const Problem& problem, ffi::ThreadPool pool,
               const ffi::Dictionary& attributes) {
  const size_t path = find_integer(attributes, "path").value_or(0);
  if (path >= cpu::supported_paths().size()) return invalid_argument("this CPU has no such vector path");

  const cpu::ThreadPool threads = {pool.num_threads(), [&](auto job) { pool.Schedule(std::move(job)); }};
  if (kernel(problem, *cpu::supported_paths()[path], threads)) return ffi::Error::Success();
  return {ffi::ErrorCode::kResourceExhausted, "jax_nvfp4: out of memory for a CPU kernel's scratch"};
}

ffi::Error matmul(ffi::ThreadPool pool, Buffer x, Buffer codes, Buffer block_scales, Buffer scale_bits,
                  ffi::RemainingArgs optional, ffi::RemainingRets results, ffi::Dictionary attributes) {
  MatmulProblem problem;
  NVFP4_RETURN_IF_ERROR(parse_matmul(x, codes, block_scales, scale_bits, {optional, attributes}, results,
                                     attributes, cpu::kFusedForms, &problem));
  if (problem.x_is_split) return invalid_argument("x must be of rank 2");
  return run(cpu::matmul, problem, pool, attributes);
}

ffi::Error transposed(ffi::ThreadPool pool, Buffer dy, Buffer codes, Buffer block_scales, Buffer scale_bits,
                      ffi::RemainingArgs optional, ffi::Result<Buffer> dx, ffi::Dictionary attributes) {
  MatmulProblem problem;
  NVFP4_RETURN_IF_ERROR(
      parse_transposed(dy, codes, block_scales, scale_bits, {optional, attributes}, *dx, &problem));
  return run(cpu::transposed, problem, pool, attributes);
}

ffi::Error dense(ffi::ThreadPool pool, Buffer x, Buffer w, Result y, ffi::Dictionary attributes) {
  NVFP4_RETURN_IF_ERROR(check_rank("x", x, 2));
  NVFP4_RETURN_IF_ERROR(check_rank("y", *y, 2));
  const int64_t n = y->dimensions()[1], k = x.dimensions()[1];
  if (k > kMaxK) return invalid_argument("x is too long");
  const bool k_is_last = find_attribute<bool>(attributes, "k_is_last").value_or(false);
  DType type;
  NVFP4_RETURN_IF_ERROR(check_float_buffer("x", x, {1, k}, &type));
  NVFP4_RETURN_IF_ERROR(check_buffer("w", w, x.element_type(), {k_is_last ? n : k, k_is_last ? k : n}));
  NVFP4_RETURN_IF_ERROR(check_buffer("y", *y, x.element_type(), {1, n}));
  const cpu::DenseProblem problem = {
      type, n, k, k_is_last, x.untyped_data(), w.untyped_data(), y->untyped_data()};
  return run(cpu::dense, problem, pool, attributes);
}

ffi::Error attention(ffi::ThreadPool pool, Buffer q, Buffer keys, Buffer values, Buffer positions, Buffer cos,
                     Buffer sin, ffi::RemainingArgs optional, Result out, ffi::RemainingRets caches,
                     ffi::Dictionary attributes) {
  cpu::AttentionProblem problem;
  NVFP4_RETURN_IF_ERROR(parse_cpu_attention(q, keys, values, positions, cos, sin, {optional, attributes},
                                            *out, caches, attributes, &problem));
  return run(cpu::attention, problem, pool, attributes);
}

auto bind_operands() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>();
}

XLA_FFI_DEFINE_HANDLER(matmul_handler, matmul, bind_operands().RemainingArgs().RemainingRets().Attrs());
XLA_FFI_DEFINE_HANDLER(transposed_handler, transposed, bind_operands().RemainingArgs().Ret<Buffer>().Attrs());
XLA_FFI_DEFINE_HANDLER(
    dense_handler, dense,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>().Attrs());
XLA_FFI_DEFINE_HANDLER(
    attention_handler, attention,
    bind_operands().Arg<Buffer>().Arg<Buffer>().RemainingArgs().Ret<Buffer>().RemainingRets().Attrs());

}  // namespace
}  // namespace nvfp4

NB_MODULE(_cpu, module) {
  nanobind::list paths;
  for (const auto* path : nvfp4::cpu::supported_paths()) paths.append(path->name);
  module.attr("PATHS") = paths;
  module.def("handlers", [] {
    nanobind::dict handlers;
    handlers["nvfp4_cpu"] = nanobind::capsule(reinterpret_cast<void*>(nvfp4::matmul_handler));
    handlers["nvfp4_cpu_transposed"] = nanobind::capsule(reinterpret_cast<void*>(nvfp4::transposed_handler));
    handlers["nvfp4_cpu_dense"] = nanobind::capsule(reinterpret_cast<void*>(nvfp4::dense_handler));
    handlers["nvfp4_cpu_attention"] = nanobind::capsule(reinterpret_cast<void*>(nvfp4::attention_handler));
    return handlers;
  });
}
