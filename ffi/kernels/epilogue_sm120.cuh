// The SM120 GEMM's epilogue, as one node of CUTLASS's visitor interface:
//
//   y[m, n] = round((sum[m, n] * w.row_scales[n]) * x.row_scales[m] + bias[n])     in float32, rounded once
//
// CUTLASS's stock nodes would need an instantiation for each type of bias and of result. Here both types
// are run-time values, and each thread reads the few rows and columns that it owns straight into registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cutlass/array.h>
#include <cutlass/numeric_conversion.h>

#include <cute/tensor.hpp>
#include <cutlass/epilogue/fusion/sm90_visitor_tma_warpspecialized.hpp>

#include "kernels/gemm_sm120.h"

namespace nvfp4::sm120 {

// Stored is float, or bfloat16_t for both 16-bit results: past this node they are only moved.
template <class Stored>
struct ScaleAndBias {
  struct SharedStorage {};

  struct Arguments {
    const float* x_scales;
    const float* w_scales;
    const void* bias;
    DType bias_type;
    DType y_type;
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

  CUTLASS_HOST_DEVICE ScaleAndBias(const Params& params, const SharedStorage&) : params(params) {}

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
    PerColumn w_scales, bias;
    bool to_fp16;

    template <int kCount>
    CUTLASS_DEVICE cutlass::Array<Stored, kCount> visit(const cutlass::Array<float, kCount>& sums,
                                                        int fragment, int subtile_m, int subtile_n) {
      auto at = [&](const auto& values, int i) {
        return values(cute::_, cute::_, cute::_, subtile_m, subtile_n)(fragment * kCount + i);
      };
      cutlass::Array<float, kCount> y;
#pragma unroll
      for (int i = 0; i < kCount; ++i) y[i] = fmaf(sums[i] * at(w_scales, i), at(x_scales, i), at(bias, i));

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

  // Reads each distinct index once. Results past the edge are never stored, so any value serves them.
  template <class T, class Indices, class Registers>
  CUTLASS_DEVICE static void gather(const T* vector, int length, const Indices& indices, Registers& out) {
    auto from = cute::filter_zeros(indices);
    auto to = cute::filter_zeros(out);
#pragma unroll
    for (int i = 0; i < cute::size(to); ++i) to(i) = static_cast<float>(vector[min(from(i), length - 1)]);
  }

  template <bool kReferenceSource, class Args>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(const Args& args) {
    using cute::_0, cute::_1, cute::get;
    const auto tile = cute::take<0, 2>(args.tile_shape_mnk);
    auto my_share = [&](int first, auto stride) {
      return cutlass::epilogue::fusion::sm90_partition_for_epilogue<kReferenceSource>(
          cute::make_tensor(cute::counting_iterator<int>(first), cute::make_layout(tile, stride)),
          args.epi_tile, args.tiled_copy, args.thread_idx);
    };
    const auto rows = my_share(get<0>(args.tile_coord_mnkl) * get<0>(tile), cute::Stride<_1, _0>{});
    const auto columns = my_share(get<1>(args.tile_coord_mnkl) * get<1>(tile), cute::Stride<_0, _1>{});
    const int m = get<0>(args.problem_shape_mnkl), n = get<1>(args.problem_shape_mnkl);

    Visitor<decltype(cute::make_tensor_like<float>(rows)), decltype(cute::make_tensor_like<float>(columns))>
        visitor;
    visitor.to_fp16 = params.y_type == DType::kF16;
    gather(params.x_scales, m, rows, visitor.x_scales);
    gather(params.w_scales, n, columns, visitor.w_scales);
    if (params.bias == nullptr) {
      cute::fill(visitor.bias, 0.0f);
    } else if (params.bias_type == DType::kBF16) {
      gather(static_cast<const __nv_bfloat16*>(params.bias), n, columns, visitor.bias);
    } else if (params.bias_type == DType::kF16) {
      gather(static_cast<const __half*>(params.bias), n, columns, visitor.bias);
    } else {
      gather(static_cast<const float*>(params.bias), n, columns, visitor.bias);
    }
    return visitor;
  }
};

}  // namespace nvfp4::sm120
