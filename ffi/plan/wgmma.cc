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
constexpr double kStoreRow = 0.00613, kWarpgroupReduction = 0.27;
constexpr double kClusterReduction = 0.301, kReductionOfBlock = 0.0724, kScatterRow = 0.00587;
constexpr double kLoopedReduction = 0.7;  // Only a cluster of two has an unrolled one.
constexpr double kScratchReduction = 2, kScratchRow = 0.012, kOverlappedReduction = 0.75;

constexpr double kReadRate = 27.2e3, kCacheRate = 73e3;  // Bytes from memory and from L2, for each SM.

double m_tile_count(const ProblemShape& shape, const WgmmaTiling& t) {
  return m_tiles(shape, t.tile_m / terms_of(shape.x_type));
}

struct TileCounts {
  double whole, tail;
};

TileCounts tile_counts(const ProblemShape& shape, const WgmmaTiling& t) {
  const double m_count = m_tile_count(shape, t);
  if (!t.has_tail()) return {std::ceil(m_count * shape.n_tiles(t.tile_n)), 0};
  const auto cut = t.cut(m_count, shape.n);
  return {m_count * cut.whole_tiles, m_count * cut.tail_tiles};
}

// One chunk of this many strips, while the share `busy` of the SMs does the same.
double chunk_microseconds(const ProblemShape& shape, const WgmmaTiling& t, int strips, double busy) {
  const double area = t.tile_m * strips;
  const double unpack =
      (t.k_warpgroups() > 1 ? kInterleavedChunkLatency : kChunkLatency) + area * kUnpackDelayOfRow +
      (t.reorders_x() ? strips * kUnpackReordered + t.tile_m * kReorderRow : strips * kUnpack);
  const double fetch =
      busy * (t.tile_m * kChunkK * 2 + strips * WgmmaTiling::kStripRows * kChunkRowBytes) / kCacheRate;
  return overlapped(8, {unpack, area * kMultiplyRow, fetch}) + (shape.k % kChunkK ? strips * kCopyScales : 0);
}

double microseconds(const ProblemShape& shape, const WgmmaTiling& t, const Device& device) {
  const auto [whole, tail] = tile_counts(shape, t);
  const double clusters = std::min<double>(whole + tail, resident_clusters(t.split_k, device));
  const double busy = clusters * t.split_k / device.sm_count;
  const int chunks = ceil_div(shape.k, kChunkK), split_chunks = ceil_div(chunks, t.ranks());
  auto multiply = [&](int strips, int count) {
    return strips ? count * chunk_microseconds(shape, t, strips, busy) : 0;
  };

  const double area = t.tile_m * t.n_warpgroups(), sent = (t.ranks() - 1.0) / t.ranks();
  double finish =
      area * kStoreRow + (shape.groups ? kFindGroup : 0) + (t.k_warpgroups() > 1 ? kWarpgroupReduction : 0);
  if (t.split_k > 1) finish += kClusterReduction + t.split_k * kReductionOfBlock + area * kScatterRow * sent;
  if (t.split_k > 2) finish += kLoopedReduction;
  const double whole_tile = multiply(t.n_warpgroups(), t.split_k > 1 ? split_chunks : chunks);
  double waves = std::ceil(whole / clusters), loops = waves * whole_tile, finishes = waves * finish;
  if (tail) {
    // Its tiles go first to the blocks that have one whole tile less.
    const double earlier = std::ceil((whole + tail) / clusters) - 1;
    const double loop = earlier * whole_tile + multiply(t.tail_own + t.tail_shared, split_chunks) +
                        multiply(t.tail_own, chunks - split_chunks);
    double last = t.tile_m * t.tail_own * kStoreRow;
    if (t.tail_shared)
      last += t.tail_own ? kOverlappedReduction : kScratchReduction + t.tile_m * t.tail_shared * kScratchRow;
    if (loop + earlier * finish + last > loops + finishes) loops = loop, finishes = earlier * finish + last;
  }
  return kLaunch + busy * t.n_warpgroups() * kFirstChunk + (shape.groups ? kGroupTable : 0) +
         overlapped(8, {loops, read_microseconds(shape, device, kReadRate)}) + finishes;
}

const char* form_obstacle(const ProblemShape& shape, const WgmmaTiling& t) {
  if (shape.groups && !t.can_group()) return "no grouped kernel has that tile";
  if (shape.forms & kGather && !t.can_gather())
    return "a gather needs a tile that reorders x, with several warpgroups";
  return nullptr;
}

const char* tail_obstacle(const ProblemShape& shape, const WgmmaTiling& t, const Device& device) {
  if (std::min(t.tail_own, t.tail_shared) < 0 || t.tail_own > t.n_warpgroups() - t.tail_shared)
    return "the tail's strips must fit in a tile";
  if (t.tail_shared ? t.tail_split < 2 || t.tail_split > std::min<int64_t>(WgmmaTiling::kMaxSplitK,
                                                                           ceil_div(shape.k, kChunkK))
                    : t.tail_split != 1)
    return "two to eight blocks share the tail's strips, with a chunk for each";
  if (!t.has_tail()) return nullptr;
  if (t.split_k != 1 || shape.groups || shape.forms & kSeveralResults)
    return "a tail needs a dense product with one result, and no clusters";
  if (t.clusters > device.sm_count) return "the blocks of a tail must all run at once";
  return nullptr;
}

const char* split_obstacle(const ProblemShape& shape, const WgmmaTiling& t) {
  if (t.split_k == 1) return t.k_warpgroups() > 1 ? "a tile_n of 64 needs split-K" : nullptr;
  if (t.split_k < 1 || t.split_k > WgmmaTiling::kMaxSplitK ||
      t.split_k * t.k_warpgroups() > ceil_div(shape.k, kChunkK))
    return "K is split over eight blocks at most, with a chunk for each warpgroup";
  if (shape.groups || t.clusters != tile_counts(shape, t).whole)
    return "split-K takes a cluster for each tile of a dense product";
  return t.partial_bytes() > t.pipeline_bytes(t.stages(0)) ? "the split-K reduction needs more shared memory"
                                                           : nullptr;
}

// Calls visit(t) for each tail that this tile can have.
template <class Visit>
void for_each_tail(const ProblemShape& shape, WgmmaTiling t, const Device& device, Visit visit) {
  for (t.tail_own = 0; t.tail_own < t.n_warpgroups(); ++t.tail_own) {
    for (t.tail_shared = !t.tail_own; t.tail_own + t.tail_shared <= t.n_warpgroups(); ++t.tail_shared) {
      for (t.tail_split = t.tail_shared ? 2 : 1;
           t.tail_split <= (t.tail_shared ? WgmmaTiling::kMaxSplitK : 1); ++t.tail_split) {
        t.clusters = device.sm_count;
        if (!tail_obstacle(shape, t, device) && tile_counts(shape, t).tail) visit(t);
      }
    }
  }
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
  const char* cause = form_obstacle(shape, t);
  if (!cause) cause = tail_obstacle(shape, t, device);
  if (!cause) cause = split_obstacle(shape, t);
  return cause ? cause : "";
}

template <>
std::vector<Candidate<WgmmaTiling>> candidates<WgmmaTiling>(const ProblemShape& shape, const Device& device) {
  std::vector<Candidate<WgmmaTiling>> found;
  if (!shape_obstacle<WgmmaTiling>(shape).empty()) return found;
  auto consider = [&](WgmmaTiling t) {
    const int resident = resident_clusters(t.split_k, device);
    const double tiles = tile_counts(shape, t).whole;
    if (t.split_k > 1 && tiles > resident * (t.split_k == 2 ? 3 : 1)) return;  // Later waves start from cold.
    t.clusters = shape.groups ? resident : t.split_k > 1 ? tiles : std::min<double>(tiles, resident);
    if (obstacle(shape, t, device).empty()) found.push_back({t, microseconds(shape, t, device)});
  };
  for (auto [tile_m, tile_n] : kCompiled) {
    for (int split_k = 1; split_k <= WgmmaTiling::kMaxSplitK; ++split_k)
      consider({tile_m, tile_n, split_k, 0, 0, 0, 1});
    std::vector<Candidate<WgmmaTiling>> tails;
    for_each_tail(shape, {tile_m, tile_n, 1, 0}, device, [&](WgmmaTiling t) {
      if (obstacle(shape, t, device).empty()) tails.push_back({t, microseconds(shape, t, device)});
    });
    if (!tails.empty()) found.push_back(fastest_first(std::move(tails)).front());
  }
  return fastest_first(std::move(found));
}

}  // namespace nvfp4
