// Tilings of the wgmma kernel.
#include "plan/model.h"

namespace nvfp4 {
namespace {

// Microseconds. Those for a row are for each row of the tile, in each warpgroup.
constexpr double kLaunch = 2.11;
constexpr double kFirstChunk = 0.23;  // For each 64 n, if every SM is fetching its own.
constexpr double kGroupTable = 1.8, kFindGroup = 0.514;

// For a chunk. Unpacking and the MMAs share the registers' ports, so their times partly add up.
constexpr double kChunkLatency = 0.197, kInterleavedChunkLatency = 0.143;
constexpr double kUnpack = 0.184, kUnpackReordered = 0.18, kUnpackDelayOfRow = 0.00326;
constexpr double kReorderRow = 0.00062;  // Once for all warpgroups.
constexpr double kMultiplyRow = 0.00379;
constexpr double kCopyScales = 0.036;  // Where TMA cannot.

// For a tile.
constexpr double kStoreRow = 0.00613, kWarpgroupReduction = 0.467;
constexpr double kClusterReduction = 0.301, kReductionOfBlock = 0.0724, kScatterRow = 0.00587;

constexpr double kReadRate = 27.2e3, kCacheRate = 73e3;  // Bytes from memory and from L2, for each SM.

double tile_count(const ProblemShape& shape, const WgmmaTiling& t) {
  const int64_t n_tiles = ceil_div(shape.n, t.tile_n);
  return std::ceil(m_tiles(shape, t.tile_m / terms_of(shape.x_type)) * n_tiles);
}

double microseconds(const ProblemShape& shape, const WgmmaTiling& t, const Device& device) {
  const double tiles = tile_count(shape, t), area = t.tile_m * t.n_warpgroups();
  const double clusters = std::min<double>(tiles, resident_clusters(t.split_k, device));
  const double waves = std::ceil(tiles / clusters), busy = clusters * t.split_k / device.sm_count;

  const double unpack = (t.k_warpgroups() > 1 ? kInterleavedChunkLatency : kChunkLatency) +
                        area * kUnpackDelayOfRow +
                        (t.reorders_x() ? t.n_warpgroups() * kUnpackReordered + t.tile_m * kReorderRow
                                        : t.n_warpgroups() * kUnpack);
  const double fetch = busy * (t.tile_m * kChunkK * 2 + t.chunk_bytes()) / kCacheRate;
  const double chunk = overlapped(8, {unpack, area * kMultiplyRow, fetch}) +
                       (shape.k % kChunkK ? t.n_warpgroups() * kCopyScales : 0);
  const double chunks = waves * ceil_div(ceil_div(shape.k, kChunkK), t.split_k);

  double finish =
      area * kStoreRow + (shape.groups ? kFindGroup : 0) + (t.k_warpgroups() > 1 ? kWarpgroupReduction : 0);
  if (t.split_k > 1)
    finish +=
        kClusterReduction + t.split_k * kReductionOfBlock + area * kScatterRow * (t.split_k - 1) / t.split_k;
  return kLaunch + busy * t.n_warpgroups() * kFirstChunk + (shape.groups ? kGroupTable : 0) +
         overlapped(8, {chunks * chunk, read_microseconds(shape, device, kReadRate)}) + waves * finish;
}

#define NVFP4_SHAPE(M, N) {M, N},
constexpr std::pair<int, int> kCompiled[] = {NVFP4_WGMMA_TILES(NVFP4_SHAPE)};
#undef NVFP4_SHAPE

}  // namespace

template <>
std::string shape_obstacle<WgmmaTiling>(const ProblemShape& shape) {
  return tensor_core_obstacle(shape, WgmmaTiling::kStepK);
}

std::string obstacle(const ProblemShape& shape, const WgmmaTiling& t, const Device& device) {
  if (auto cause = shape_obstacle<WgmmaTiling>(shape); !cause.empty()) return cause;
  if (device.capability != 90 || device.shared_memory < WgmmaTiling::kSharedLimit) {
    return "it needs compute capability 9.0";
  }
  if (!std::count(std::begin(kCompiled), std::end(kCompiled), std::pair(t.tile_m, t.tile_n))) {
    return "no kernel has that tile";
  }
  if (t.clusters < 1 || t.clusters > 65535) return "the grid must have from 1 to 65,535 clusters";
  if (t.split_k == 1) return t.k_warpgroups() > 1 ? "a tile_n of 64 needs split-K" : "";
  if (t.split_k < 1 || t.split_k > WgmmaTiling::kMaxSplitK ||
      t.split_k * t.k_warpgroups() > ceil_div(shape.k, kChunkK)) {
    return "K is split over eight blocks at most, with a chunk for each warpgroup";
  }
  if (shape.groups || t.clusters != tile_count(shape, t))
    return "split-K takes a cluster for each tile of a dense product";
  return t.reduction_bytes() > t.pipeline_bytes(t.stages(0))
             ? "the split-K reduction needs more shared memory"
             : "";
}

template <>
std::vector<Candidate<WgmmaTiling>> candidates<WgmmaTiling>(const ProblemShape& shape, const Device& device) {
  std::vector<Candidate<WgmmaTiling>> found;
  if (!shape_obstacle<WgmmaTiling>(shape).empty()) return found;
  auto consider = [&](WgmmaTiling t) {
    const int resident = resident_clusters(t.split_k, device);
    const double tiles = tile_count(shape, t);
    if (t.split_k > 1 && tiles > resident * (t.split_k == 2 ? 3 : 1)) return;  // Later waves start from cold.
    t.clusters = shape.groups ? resident : t.split_k > 1 ? tiles : std::min<double>(tiles, resident);
    if (obstacle(shape, t, device).empty()) found.push_back({t, microseconds(shape, t, device)});
  };
  for (auto [tile_m, tile_n] : kCompiled) {
    for (int split_k = 1; split_k <= WgmmaTiling::kMaxSplitK; ++split_k)
      consider({tile_m, tile_n, split_k, 0});
  }
  return fastest_first(std::move(found));
}

}  // namespace nvfp4
