// Chooses the form of the mma kernel for a call, and launches it. kernel.cuh has the kernel.
#include "kernels/mma_sm80/kernel.cuh"

namespace nvfp4 {
namespace mma {
namespace {

template <class X, Variant kVariant>
auto kernel_for(int tile_m) {
  if constexpr (!Config<X, 1, kVariant>::kOnePass) {
    if constexpr (!std::is_same_v<X, float>) {
      if (tile_m > 16) return preloaded<nvfp4_mma<Config<X, 4, kVariant>>>();
    }
    if (tile_m > 8) return preloaded<nvfp4_mma<Config<X, 2, kVariant>>>();
  }
  // Up to 8 rows, a product of several passes is too long to gain by a kernel without the forms.
  return preloaded<nvfp4_mma<Config<X, 1, kVariant == Variant::kPlain ? Variant::kDense : kVariant>>>();
}

auto kernel_for(const Parameters& p, bool aligned) {
  return with_type(p.problem.x_type, [&](auto element) {
    using X = decltype(element);
    if (!aligned) return kernel_for<X, Variant::kUnaligned>(p.tile_m);
    if (p.problem.groups) return kernel_for<X, Variant::kGrouped>(p.tile_m);
    if (p.tile_m <= 8 && p.has_one_pass())
      return p.forms ? kernel_for<X, Variant::kShort>(p.tile_m)
                     : kernel_for<X, Variant::kShortPlain>(p.tile_m);
    return p.forms ? kernel_for<X, Variant::kDense>(p.tile_m) : kernel_for<X, Variant::kPlain>(p.tile_m);
  });
}

}  // namespace
}  // namespace mma

cudaError_t load_mma() { return load_listed_kernels(); }

cudaError_t launch_mma(const MatmulProblem& problem, const MmaTiling& tiling, cudaStream_t stream) {
  using namespace mma;
  const Parameters parameters(problem, tiling);
  return launch(kernel_for(parameters, has_aligned_operands(problem)), launch_shape(problem, tiling), stream,
                parameters);
}

cudaError_t launch_mma_in_clusters(const MatmulProblem& problem, const MmaTiling& tiling, int cluster_blocks,
                                   cudaStream_t stream) {
  using namespace mma;
  if (tiling.terms || tiling.split_k != 1 || (problem.groups && cluster_blocks != 1))
    return cudaErrorInvalidValue;
  const Parameters parameters(problem, tiling);
  LaunchShape shape = launch_shape(problem, tiling);
  shape.blocks.x = ceil_div(shape.blocks.x, cluster_blocks) * cluster_blocks;
  shape.cluster_blocks = cluster_blocks;
  return launch(kernel_for(parameters, false), shape, stream, parameters);
}

}  // namespace nvfp4
