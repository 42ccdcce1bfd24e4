// Tilings of the FP8 kernel.
#include "plan/model.h"

namespace nvfp4 {
namespace {

// Microseconds. Those for a row are for each row of the tile, in each warpgroup.
constexpr double kLaunches = 4.4, kGroupTable = 1.8;
constexpr double kChunkLatency = 0.3, kUnpack = 0.072, kMultiplyRow = 0.00183;  // For a chunk.
constexpr double kFinish = 0.55, kStoreRow = 0.0045;                            // For a tile.
constexpr double kReduction = 1, kSendRow = 0.011;                              // With split-K.
constexpr double kReadRate = 27.2e3;  // Bytes from memory, for each SM.

double tile_count(const ProblemShape& shape, const Fp8Tiling& t) {
  return std::ceil(m_tiles(shape, t.tile_m) * shape.n_tiles(t.tile_n));
}

double microseconds(const ProblemShape& shape, const Fp8Tiling& t, const Device& device) {
  const double waves = std::ceil(tile_count(shape, t) / resident_clusters(t.split_k, device));
  const double chunk = kChunkLatency + t.consumers() * (kUnpack + t.tile_m * kMultiplyRow);
  const double multiply = waves * ceil_div(ceil_div(shape.k, kChunkK), t.split_k) * chunk;
  const double quantize =
      double(shape.m) * shape.k * (size_of(shape.x_type) + 1) / (kReadRate * device.sm_count);
  const double stored_rows = std::min<double>(shape.m, t.tile_m) * t.consumers() / t.split_k;
  const double reduce = t.split_k > 1 ? kReduction + (t.split_k - 1) * stored_rows * kSendRow : 0;
  return kLaunches + (shape.groups ? kGroupTable : 0) + quantize +
         overlapped(8, {multiply, read_microseconds(shape, device, kReadRate)}) + reduce +
         waves * (kFinish + stored_rows * kStoreRow);
}

#define NVFP4_SHAPE(M, N) {M, N},
constexpr std::pair<int, int> kCompiled[] = {NVFP4_FP8_TILES(NVFP4_SHAPE)};
#undef NVFP4_SHAPE

}  // namespace

template <>
std::string shape_obstacle<Fp8Tiling>(const ProblemShape& shape) {
  return tensor_core_obstacle(shape, Fp8Tiling::kStepK);
}

std::string obstacle(const ProblemShape& shape, const Fp8Tiling& t, const Device& device) {
  if (auto cause = shape_obstacle<Fp8Tiling>(shape); !cause.empty()) return cause;
  if (device.capability != 90 || device.shared_memory < Fp8Tiling::kSharedLimit)
    return "it needs compute capability 9.0";
  if (!std::count(std::begin(kCompiled), std::end(kCompiled), std::pair(t.tile_m, t.tile_n)))
    return "no kernel has that tile";
  if (t.clusters < 1 || t.clusters > 65535) return "the grid must have from 1 to 65,535 clusters";
  if (t.split_k == 1) return "";
  if (t.split_k < 1 || t.split_k > std::min<int64_t>(Fp8Tiling::kMaxSplitK, ceil_div(shape.k, kChunkK)))
    return "K is split over eight blocks at most, with a chunk for each";
  if (shape.groups || t.clusters != tile_count(shape, t))
    return "split-K takes a cluster for each tile of a dense product";
  return t.reduction_bytes() > t.pipeline_bytes(t.stages(0))
             ? "the split-K reduction needs more shared memory"
             : "";
}

template <>
std::vector<Candidate<Fp8Tiling>> candidates<Fp8Tiling>(const ProblemShape& shape, const Device& device) {
  std::vector<Candidate<Fp8Tiling>> found;
  if (!shape_obstacle<Fp8Tiling>(shape).empty()) return found;
  for (auto [tile_m, tile_n] : kCompiled) {
    for (int split_k = 1; split_k <= Fp8Tiling::kMaxSplitK; ++split_k) {
      Fp8Tiling t = {tile_m, tile_n, split_k, resident_clusters(split_k, device)};
      const double tiles = tile_count(shape, t);
      if (split_k > 1 && tiles > t.clusters) continue;
      if (!shape.groups) t.clusters = std::min<double>(tiles, t.clusters);
      if (obstacle(shape, t, device).empty()) found.push_back({t, microseconds(shape, t, device)});
    }
  }
  return fastest_first(std::move(found));
}

}  // namespace nvfp4
