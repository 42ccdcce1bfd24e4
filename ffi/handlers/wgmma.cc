// A matmul handler with one more result, which comes first: the tiling's scratch memory.
#include "kernels/wgmma_sm90/wgmma.h"

#include "handlers/matmul.h"
#include "kernels/mma_sm80/combine.h"
#include "kernels/mma_sm80/mma.h"

namespace nvfp4 {
namespace {

constexpr Forms kFusable = kSeveralResults | kGated | kResidual | kGather | kCombine;

// Addresses are known only now. mma takes any, and every shape and form that wgmma does.
//
// They can also change from one run of a CUDA graph to the next. Updating a graph's node replaces its kernel
// and grid, but silently keeps its cluster size. So mma must run in clusters of wgmma's size.
ffi::Error fall_back(const MatmulProblem& problem, int cluster_blocks, const Device& device,
                     cudaStream_t stream) {
  ProblemShape shape = shape_of(problem);
  shape.forms &= ~kCombine;
  for (const auto& [tiling, microseconds] : candidates<MmaTiling>(shape, device)) {
    if (tiling.split_k > 1 || tiling.terms) continue;
    return cuda_status("mma", launch_mma_in_clusters(problem, tiling, cluster_blocks, stream));
  }
  return cannot_run("wgmma", "its operands are not aligned, and no tiling of mma fits");
}

ffi::Error run(cudaStream_t stream, int32_t ordinal, Buffer x, Buffer codes, Buffer block_scales,
               Buffer scale_bits, ffi::RemainingArgs optional, Result scratch, ffi::RemainingRets results,
               ffi::Dictionary attributes) {
  MatmulProblem problem;
  NVFP4_RETURN_IF_ERROR(parse_matmul(x, codes, block_scales, scale_bits, {optional, attributes}, results,
                                     attributes, kFusable, &problem));
  // The MMA reads x from shared memory as TMA leaves it, so the kernel cannot split float32 itself.
  if (problem.x_type == DType::kF32 && !problem.x_is_split)
    return cannot_run("wgmma", "float32 x must be split");

  Device device;
  NVFP4_RETURN_IF_ERROR(describe_device(ordinal, &device));
  WgmmaTiling tiling;
  NVFP4_RETURN_IF_ERROR(parse_tiling_for("wgmma", problem, attributes, device, &tiling));
  NVFP4_RETURN_IF_ERROR(check_buffer("the scratch", *scratch, ffi::U8, {tiling.scratch_bytes()}));
  void* const memory = scratch->untyped_data();
  NVFP4_RETURN_IF_ERROR(wgmma_can_address(problem, memory)
                            ? cuda_status("wgmma", launch_wgmma(problem, tiling, memory, stream))
                            : fall_back(problem, tiling.split_k, device, stream));
  return cuda_status("the weighted sum", launch_combine(problem, device.capability, stream));
}

NVFP4_HANDLER(wgmma, run, bind_matmul_operands().Ret<Buffer>().RemainingRets().Attrs(), load_wgmma, load_mma,
              load_combine);

}  // namespace
}  // namespace nvfp4
