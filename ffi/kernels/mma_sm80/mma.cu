// Chooses the form of the mma kernel for a call, and launches it. kernel.cuh has the kernel.
#include "kernels/mma_sm80/kernel.cuh"

namespace nvfp4 {
namespace mma {
namespace {

template <Variant kVariant>
auto kernel_for(const MatmulProblem& problem, int tile_m) {
  return with_type(problem.x_type, [&](auto element) {
    using X = decltype(element);
    if constexpr (!Config<X, 1, kVariant>::kOnePass) {
      if constexpr (!std::is_same_v<X, float>) {
        if (tile_m > 16) return preloaded<nvfp4_mma<Config<X, 4, kVariant>>>();
      }
      if (tile_m > 8) return preloaded<nvfp4_mma<Config<X, 2, kVariant>>>();
    }
    return preloaded<nvfp4_mma<Config<X, 1, kVariant>>>();
  });
}

bool has_aligned_operands(const MatmulProblem& p) {
  const Fusion& f = p.fusion;
  bool aligned = is_aligned(p.x, 16) && !p.x_is_split && is_aligned(p.group_sizes, 4) &&
                 is_aligned(f.gather, 4) && is_aligned(f.norm_gain.data, 16) &&
                 f.residual.has_aligned_elements() && f.combine.has_aligned_elements();
  for (const Weight& w : f.weights)
    aligned &= is_aligned(w.codes, 16) && is_aligned(w.block_scales, 2) && w.epilogue.has_aligned_elements();
  return aligned;
}

}  // namespace
}  // namespace mma

cudaError_t load_mma() { return load_listed_kernels(); }

cudaError_t launch_mma(const MatmulProblem& problem, const MmaTiling& tiling, cudaStream_t stream) {
  using namespace mma;
  const Parameters parameters(problem, tiling);
  const int tile_m = tiling.tile_m;
  const auto kernel = !has_aligned_operands(problem)       ? kernel_for<Variant::kUnaligned>(problem, tile_m)
                      : parameters.work == Work::kCombined ? kernel_for<Variant::kCombined>(problem, tile_m)
                      : parameters.work == Work::kRows     ? kernel_for<Variant::kRows>(problem, tile_m)
                      : parameters.work == Work::kGrouped  ? kernel_for<Variant::kGrouped>(problem, tile_m)
                      : tile_m > 8 || !parameters.has_one_pass()
                          ? kernel_for<Variant::kDense>(problem, tile_m)
                      : problem.fusion.forms ? kernel_for<Variant::kShort>(problem, tile_m)
                                             : kernel_for<Variant::kShortPlain>(problem, tile_m);
  return launch(kernel, launch_shape(problem, tiling), stream, parameters);
}

cudaError_t launch_mma_in_clusters(const MatmulProblem& problem, MmaTiling tiling, int cluster_blocks,
                                   cudaStream_t stream) {
  using namespace mma;
  if (tiling.split_k != 1 || (problem.groups && cluster_blocks != 1)) return cudaErrorInvalidValue;
  tiling.terms = 0;
  LaunchShape shape = launch_shape(problem, tiling);
  shape.blocks.x = ceil_div(shape.blocks.x, cluster_blocks) * cluster_blocks;
  shape.cluster_blocks = cluster_blocks;
  return launch(kernel_for<Variant::kUnaligned>(problem, tiling.tile_m), shape, stream,
                Parameters(problem, tiling));
}

}  // namespace nvfp4
