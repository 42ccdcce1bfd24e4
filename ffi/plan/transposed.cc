// Tilings of the transposed kernel.
#include "plan/model.h"

namespace nvfp4 {
namespace {

// Microseconds, fitted on an H200.
constexpr double kLaunch = 3.1, kGroupTable = 2.3;

// For 64 n of 128 k. Unpacking and the MMAs share the registers' ports, so their times partly add up.
constexpr double kUnpack = 0.168, kUnpackOfWideTile = 0.141, kUnpackDelayOfRow = 0.0013,
                 kMultiplyRow = 0.0022;

// For a tile. Those for a row are for 128 k of it.
constexpr double kTile = 0.32, kFindGroup = 0.11, kStoreRow = 0.0072;
constexpr double kClusterReduction = 0.77, kScatterRow = 0.0174;

constexpr double kReadRate = 24.4e3, kCacheRate = 63.4e3;  // Bytes from memory and from L2, for each SM.

double tile_count(const ProblemShape& shape, const TransposedTiling& t) {
  return std::ceil(m_tiles(shape, t.tile_m) * ceil_div(shape.k, t.tile_k));
}

double microseconds(const ProblemShape& shape, const TransposedTiling& t, const Device& device) {
  const double tiles = tile_count(shape, t), width = t.tile_k / 128, area = t.tile_m * width;
  const double clusters = std::min<double>(tiles, resident_clusters(t.split_n, device));
  const double waves = std::ceil(tiles / clusters), busy = clusters * t.split_n / device.sm_count;

  const double unpack = width * (width > 1 ? kUnpackOfWideTile : kUnpack) + area * kUnpackDelayOfRow;
  const double fetch = busy * (t.tile_m * 128 + t.tile_k * 36) / kCacheRate;
  const double steps = waves * ceil_div(ceil_div(shape.n, t.stage_n()), t.split_n) * t.stage_n() / 64;
  const double mainloop = steps * overlapped(8, {unpack, area * kMultiplyRow, fetch});

  double finish = kTile + area * kStoreRow + (shape.groups ? kFindGroup : 0);
  if (t.split_n > 1) finish += kClusterReduction + area * kScatterRow * (t.split_n - 1) / t.split_n;
  return kLaunch + (shape.groups ? kGroupTable : 0) +
         overlapped(8, {mainloop, read_microseconds(shape, device, kReadRate)}) + waves * finish;
}

#define NVFP4_SHAPE(M, K) {M, K},
constexpr std::pair<int, int> kCompiled[] = {NVFP4_TRANSPOSED_TILES(NVFP4_SHAPE)};
#undef NVFP4_SHAPE

}  // namespace

template <>
std::string shape_obstacle<TransposedTiling>(const ProblemShape& shape) {
  if (shape.n % TransposedTiling::kStepN) {
    return "N = " + std::to_string(shape.n) + " is not a multiple of " +
           std::to_string(TransposedTiling::kStepN);
  }
  if (auto cause = tensor_core_obstacle(shape, TransposedTiling::kStepK); !cause.empty()) return cause;
  ProblemShape swapped = shape;  // Its tiles lie along K.
  std::swap(swapped.n, swapped.k);
  return tensor_core_obstacle(swapped, 1);
}

std::string obstacle(const ProblemShape& shape, const TransposedTiling& t, const Device& device) {
  if (auto cause = shape_obstacle<TransposedTiling>(shape); !cause.empty()) return cause;
  if (device.capability != 90 || device.shared_memory < TransposedTiling::kSharedLimit) {
    return "it needs compute capability 9.0";
  }
  if (!std::count(std::begin(kCompiled), std::end(kCompiled), std::pair(t.tile_m, t.tile_k))) {
    return "no kernel has that tile";
  }
  if (t.clusters < 1 || t.clusters > 65535) return "the grid must have from 1 to 65,535 clusters";
  if (t.split_n < 1 || t.split_n > TransposedTiling::kMaxSplitN ||
      t.split_n > ceil_div(shape.n, t.stage_n())) {
    return "N is split over eight blocks at most, with a stage for each";
  }
  if (t.stages(shape.groups) < TransposedTiling::kProducers) return "its stages need more shared memory";
  if (t.split_n == 1) return "";
  if (shape.groups || t.clusters != tile_count(shape, t)) {
    return "splitting N takes a cluster for each tile of a dense product";
  }
  const bool fits = t.share_bytes() + t.result_bytes() <= t.stages(0) * t.stage_bytes();
  return fits ? "" : "the reduction needs more shared memory";
}

template <>
std::vector<Candidate<TransposedTiling>> candidates<TransposedTiling>(const ProblemShape& shape,
                                                                      const Device& device) {
  std::vector<Candidate<TransposedTiling>> found;
  if (!shape_obstacle<TransposedTiling>(shape).empty()) return found;
  for (auto [tile_m, tile_k] : kCompiled) {
    for (int split_n = 1; split_n <= TransposedTiling::kMaxSplitN; ++split_n) {
      TransposedTiling t = {tile_m, tile_k, split_n, 0};
      const int resident = resident_clusters(split_n, device);
      const double tiles = tile_count(shape, t);
      if (split_n > 1 && tiles > resident * (split_n == 2 ? 3 : 1)) continue;  // Later waves start from cold.
      t.clusters = shape.groups ? resident : split_n > 1 ? tiles : std::min<double>(tiles, resident);
      if (obstacle(shape, t, device).empty()) found.push_back({t, microseconds(shape, t, device)});
    }
  }
  return fastest_first(std::move(found));
}

}  // namespace nvfp4
