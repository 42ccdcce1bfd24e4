// Defines Gemm with CUTLASS's collective builders: a persistent kernel in which one warp feeds a TMA pipeline
// and eight multiply kTileM x 128 x 128 tiles with the block-scaled mma.sync.
//
// The schedule is the cooperative one with the static tile scheduler. It needs no workspace, sums in a fixed
// order, and avoids a missing fence in CUTLASS 4.2.0's pingpong schedule under cluster launch control.
#pragma once

// CUTLASS's headers are not self-contained: this order matters.
// clang-format off
#include <cutlass/cutlass.h>
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <cutlass/device_kernel.h>
// clang-format on

#include <algorithm>
#include <type_traits>

#include "kernels/common/launch.cuh"
#include "kernels/gemm_sm120/gemm.h"
#include "kernels/gemm_sm120/visitor.cuh"

#ifndef NDEBUG
#error "without NDEBUG, CUTLASS aborts the process where we return an error"
#endif

namespace nvfp4::sm120 {

template <int kTileM, int kResultBytes>
struct Collectives {
  using Input = cutlass::nv_float4_t<cutlass::float_e2m1_t>;
  using Stored = std::conditional_t<kResultBytes == 4, float, cutlass::bfloat16_t>;
  using Tile = cute::Shape<cute::Int<kTileM>, cute::_128, cute::_128>;
  using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;
  using RowMajor = cutlass::layout::RowMajor;
  static constexpr int kInputAlignment = 32, kResultAlignment = 16 / kResultBytes;  // elements in 16 bytes

  using CollectiveEpilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm120, cutlass::arch::OpClassBlockScaledTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, RowMajor, kResultAlignment, Stored,
      RowMajor, kResultAlignment, cutlass::epilogue::collective::EpilogueScheduleAuto,
      EpilogueNode<Stored>>::CollectiveOp;

  using CollectiveMainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm120, cutlass::arch::OpClassBlockScaledTensorOp, Input, RowMajor, kInputAlignment,
      Input, cutlass::layout::ColumnMajor, kInputAlignment, float, Tile, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<int{
          sizeof(typename CollectiveEpilogue::SharedStorage)}>,
      cutlass::gemm::KernelTmaWarpSpecializedCooperative>::CollectiveOp;

  using Kernel =
      cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, CollectiveMainloop,
                                           CollectiveEpilogue, cutlass::gemm::StaticPersistentScheduler>;
  static_assert(Kernel::SharedStorageSize <= cutlass::arch::sm120_smem_capacity_bytes);
};

// Finishes the descriptor that CUTLASS has made for a tensor of `bytes`; false if the driver refused it,
// which CUTLASS only prints. Some drivers set a bit that on Blackwell is valid only from 128 KiB up, and lets
// TMA fault past the end of a smaller tensor. From 4.3.4 on CUTLASS clears it, but only under drivers up to
// CUDA 13.1, and the release notes of driver 595.71.05 still list the fault. So no driver is trusted here.
template <class Copy>
bool finish_descriptor(Copy& copy, int64_t bytes) {
  auto& words = const_cast<cute::TmaDescriptor*>(copy.get_tma_descriptor())->opaque;
  if (bytes < 128 * 1024) words[1] &= ~(uint64_t{1} << 21);
  return std::any_of(std::begin(words), std::end(words), [](uint64_t word) { return word != 0; });
}

template <int kTileM, int kResultBytes>
cudaError_t Gemm<kTileM, kResultBytes>::load() {
  return load_listed_kernels();
}

template <int kTileM, int kResultBytes>
cudaError_t Gemm<kTileM, kResultBytes>::launch(const GemmProblem& p, const GemmTiling& tiling,
                                               cudaStream_t stream) {
  using Types = Collectives<kTileM, kResultBytes>;
  using Kernel = typename Types::Kernel;
  using ScaleLayouts = typename Types::CollectiveMainloop::Sm1xxBlkScaledConfig;
  auto codes = [](const PackedMatrix& o) { return reinterpret_cast<const cutlass::float_e2m1_t*>(o.codes); };
  auto scales = [](const PackedMatrix& o) {
    return reinterpret_cast<const cutlass::float_ue4m3_t*>(o.swizzled);
  };

  const auto shape = cute::make_shape(p.m, p.n, p.k, 1);
  const auto x_layout = ScaleLayouts::tile_atom_to_shape_SFA(shape);
  const auto w_layout = ScaleLayouts::tile_atom_to_shape_SFB(shape);
  typename Kernel::Arguments arguments{};
  arguments.mode = cutlass::gemm::GemmUniversalMode::kGemm;
  arguments.problem_shape = shape;
  arguments.mainloop = {codes(p.x), {int64_t{p.k}, {}, 0}, codes(p.w), {int64_t{p.k}, {}, 0}, scales(p.x),
                        x_layout,   scales(p.w),           w_layout};
  arguments.epilogue.thread = {p.x_scales, p.epilogue};
  arguments.epilogue.ptr_D = static_cast<typename Types::Stored*>(p.epilogue.y);
  arguments.epilogue.dD = {int64_t{p.n}, {}, 0};
  arguments.hw_info.sm_count = tiling.blocks;
  arguments.scheduler.max_swizzle_size = tiling.band;
  if (size_of(p.epilogue.y_type) != kResultBytes || !Kernel::can_implement(arguments))
    return cudaErrorInvalidValue;

  auto params = Kernel::to_underlying_arguments(arguments, /*workspace=*/nullptr);
  if (!finish_descriptor(params.mainloop.tma_load_a, int64_t{p.m} * p.k / 2) ||
      !finish_descriptor(params.mainloop.tma_load_b, int64_t{p.n} * p.k / 2) ||
      !finish_descriptor(params.mainloop.tma_load_sfa, cute::cosize(x_layout)) ||
      !finish_descriptor(params.mainloop.tma_load_sfb, cute::cosize(w_layout)) ||
      !finish_descriptor(params.epilogue.tma_store_d, int64_t{p.m} * p.n * kResultBytes)) {
    return cudaErrorInvalidValue;
  }

  const LaunchShape grid = {Kernel::get_grid_shape(params), Kernel::get_block_shape(), shared_memory()};
  return nvfp4::launch(preloaded<cutlass::device_kernel<Kernel>>(), grid, stream, params);
}

template <int kTileM, int kResultBytes>
int Gemm<kTileM, kResultBytes>::shared_memory() {
  return Collectives<kTileM, kResultBytes>::Kernel::SharedStorageSize;
}

template <int kTileM, int kResultBytes>
int Gemm<kTileM, kResultBytes>::scale_offset(int rows, int k, int row, int block) {
  using ScaleLayouts = typename Collectives<kTileM, kResultBytes>::CollectiveMainloop::Sm1xxBlkScaledConfig;
  return ScaleLayouts::tile_atom_to_shape_SFA(cute::make_shape(rows, rows, k, 1))(row, 16 * block, 0);
}

}  // namespace nvfp4::sm120
