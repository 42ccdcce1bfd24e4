// Runs the common epilogue in the SM120 GEMM, as one node of CUTLASS's epilogue visitor tree. The accumulator
// is first multiplied by x's row scale.
//
// CUTLASS's stock nodes would need an instantiation for each type of bias and of result. Here both types
// are run-time values, and each thread loads the operands of its few m and n straight into registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cutlass/array.h>
#include <cutlass/numeric_conversion.h>

#include <cute/tensor.hpp>
#include <cutlass/epilogue/fusion/sm90_visitor_tma_warpspecialized.hpp>

#include "kernels/gemm_sm120/gemm.h"

namespace nvfp4::sm120 {

// Stored is float, or bfloat16_t for both 16-bit results: past this node they are only moved.
template <class Stored>
struct EpilogueNode {
  struct SharedStorage {};

  struct Arguments {
    const float* x_scales;
    Epilogue epilogue;
  };
  using Params = Arguments;

  template <class Shape>
  static constexpr Params to_underlying_arguments(const Shape&, const Arguments& arguments, void*) {
    return arguments;
  }
  template <class Shape>
  static bool can_implement(const Shape&, const Arguments&) {
    return true;
  }
  template <class Shape>
  static size_t get_workspace_size(const Shape&, const Arguments&) {
    return 0;
  }

  Params params;

  CUTLASS_HOST_DEVICE EpilogueNode(const Params& params, const SharedStorage&) : params(params) {}

  CUTLASS_DEVICE bool is_producer_load_needed() const { return false; }
  CUTLASS_DEVICE bool is_C_load_needed() const { return false; }
  template <class Args>
  CUTLASS_DEVICE auto get_producer_load_callbacks(const Args&) {
    return cutlass::epilogue::fusion::EmptyProducerLoadCallbacks{};
  }

  // Both kinds of register tensor are indexed like the thread's results, (element, _, _, subtile m,
  // subtile n), with stride 0 wherever the value repeats.
  template <class PerRow, class PerColumn>
  struct Visitor : cutlass::epilogue::fusion::EmptyConsumerStoreCallbacks {
    PerRow x_scales;
    PerColumn columns;
    bool to_fp16;

    template <int kCount>
    CUTLASS_DEVICE cutlass::Array<Stored, kCount> visit(const cutlass::Array<float, kCount>& accumulators,
                                                        int fragment, int subtile_m, int subtile_n) {
      auto at = [&](const auto& values, int i) {
        return values(cute::_, cute::_, cute::_, subtile_m, subtile_n)(fragment * kCount + i);
      };
      cutlass::Array<float, kCount> y;
#pragma unroll
      for (int i = 0; i < kCount; ++i) y[i] = at(columns, i).apply(accumulators[i] * at(x_scales, i));

      if constexpr (sizeof(Stored) == 2) {
        if (to_fp16) {
          auto halves = cutlass::NumericArrayConverter<cutlass::half_t, float, kCount>{}(y);
          cutlass::Array<Stored, kCount> bits;
          memcpy(&bits, &halves, sizeof(bits));
          return bits;
        }
      }
      return cutlass::NumericArrayConverter<Stored, float, kCount>{}(y);
    }
  };

  // Loads each distinct index once. Results past the edge are never stored, so any value serves them.
  template <class Indices, class Registers, class Load>
  CUTLASS_DEVICE static void gather(const Indices& indices, int length, Registers& out, Load load) {
    auto from = cute::filter_zeros(indices);
    auto to = cute::filter_zeros(out);
#pragma unroll
    for (int i = 0; i < cute::size(to); ++i) to(i) = load(min(from(i), length - 1));
  }

  template <bool kReferenceSource, class Args>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(const Args& args) {
    using cute::_0, cute::_1, cute::get;
    const auto tile = cute::take<0, 2>(args.tile_shape_mnk);
    auto thread_partition = [&](int first, auto stride) {
      return cutlass::epilogue::fusion::sm90_partition_for_epilogue<kReferenceSource>(
          cute::make_tensor(cute::counting_iterator<int>(first), cute::make_layout(tile, stride)),
          args.epi_tile, args.tiled_copy, args.thread_idx);
    };
    const auto rows = thread_partition(get<0>(args.tile_coord_mnkl) * get<0>(tile), cute::Stride<_1, _0>{});
    const auto columns =
        thread_partition(get<1>(args.tile_coord_mnkl) * get<1>(tile), cute::Stride<_0, _1>{});
    const int m = get<0>(args.problem_shape_mnkl), n = get<1>(args.problem_shape_mnkl);

    const Epilogue& epilogue = params.epilogue;
    Visitor<decltype(cute::make_tensor_like<float>(rows)),
            decltype(cute::make_tensor_like<ColumnOperands>(columns))>
        visitor;
    visitor.to_fp16 = epilogue.y_type == DType::kF16;
    gather(rows, m, visitor.x_scales, [&](int i) { return params.x_scales[i]; });
    gather(columns, n, visitor.columns,
           [&](int i) { return ColumnLoad</*kAligned=*/true>(epilogue, i, true).get(epilogue); });
    return visitor;
  }
};

}  // namespace nvfp4::sm120
