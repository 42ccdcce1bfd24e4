// Tilings of the wgmma kernel.
#include "plan/model.h"

namespace nvfp4 {
namespace {

// Microseconds. Those for a token are for each token of the tile, in each warpgroup.
constexpr double kLaunch = 2.11;
constexpr double kFirstChunk = 0.23;  // For each warpgroup's rows, if every SM is fetching its own.
constexpr double kGroupTable = 1.8, kFindGroup = 0.514;

// For a chunk. Unpacking and the MMAs share the registers' ports, so their times partly add up.
constexpr double kChunkLatency = 0.197, kChunkLatencyInTurns = 0.143;
constexpr double kUnpack = 0.184, kUnpackReordered = 0.18, kUnpackDelayOfToken = 0.00326;
constexpr double kReorderToken = 0.00062;  // Once for all warpgroups.
constexpr double kMultiplyToken = 0.00379;
constexpr double kCopyScales = 0.036;  // Where TMA cannot.

// For a tile.
constexpr double kWriteToken = 0.00613, kMergeTurns = 0.467;
constexpr double kExchange = 0.301, kExchangeWithBlock = 0.0724, kSendToken = 0.00587;

constexpr double kReadRate = 27.2e3, kCacheRate = 73e3;  // Bytes from memory and from L2, for each SM.

// How many clusters run at once. A cluster stays within a GPC, of about 16 SMs, and on an H200 an eleventh of
// the SMs take no cluster of more than two.
int resident_clusters(int blocks, const Target& target) {
  if (blocks <= 2) return std::max(target.sm_count / blocks, 1);
  const int sms = target.sm_count * 10 / 11;
  return sms / 16 * (16 / blocks) + sms % 16 / blocks;
}

double tile_count(const Workload& work, const WgmmaTiling& t) {
  const int64_t row_tiles = ceil_div<int64_t>(work.n, t.rows());
  return std::ceil(token_tiles(work, t.tokens / terms_of(work.x_type)) * row_tiles);
}

double microseconds(const Workload& work, const WgmmaTiling& t, const Target& target) {
  const double tiles = tile_count(work, t), area = t.tokens * t.warpgroups;
  const double clusters = std::min<double>(tiles, resident_clusters(t.split, target));
  const double waves = std::ceil(tiles / clusters), busy = clusters * t.split / target.sm_count;

  const double unpack =
      (t.turns() > 1 ? kChunkLatencyInTurns : kChunkLatency) + area * kUnpackDelayOfToken +
      (t.reorders_x() ? t.warpgroups * kUnpackReordered + t.tokens * kReorderToken : t.warpgroups * kUnpack);
  const double fetch = busy * (t.tokens * kChunkK * 2 + t.chunk_bytes()) / kCacheRate;
  const double chunk = overlapped(8, {unpack, area * kMultiplyToken, fetch}) +
                       (work.k % kChunkK ? t.warpgroups * kCopyScales : 0);
  const double chunks = waves * ceil_div<int64_t>(ceil_div<int64_t>(work.k, kChunkK), t.split);

  double finish = area * kWriteToken + (work.groups ? kFindGroup : 0) + (t.turns() > 1 ? kMergeTurns : 0);
  if (t.split > 1)
    finish += kExchange + t.split * kExchangeWithBlock + area * kSendToken * (t.split - 1) / t.split;
  return kLaunch + busy * t.warpgroups * kFirstChunk + (work.groups ? kGroupTable : 0) +
         overlapped(8, {chunks * chunk, read_microseconds(work, target, kReadRate)}) + waves * finish;
}

#define NVFP4_SHAPE(TOKENS, WARPGROUPS) {TOKENS, WARPGROUPS},
constexpr std::pair<int, int> kCompiled[] = {NVFP4_WGMMA_TILES(NVFP4_SHAPE)};
#undef NVFP4_SHAPE

}  // namespace

std::string wgmma_obstacle(const Workload& work) { return shape_obstacle(work, WgmmaTiling::kStepK); }

std::string obstacle(const Workload& work, const WgmmaTiling& t, const Target& target) {
  if (auto cause = wgmma_obstacle(work); !cause.empty()) return cause;
  if (target.capability != 90 || target.shared_memory < WgmmaTiling::kSharedLimit) {
    return "it needs compute capability 9.0";
  }
  if (!std::count(std::begin(kCompiled), std::end(kCompiled), std::pair(t.tokens, t.warpgroups))) {
    return "no kernel has that tile";
  }
  if (t.clusters < 1 || t.clusters > 65535) return "the grid must have from 1 to 65,535 clusters";
  if (t.split == 1) return t.turns() > 1 ? "a tile of 64 rows needs split K" : "";
  if (t.split < 1 || t.split > WgmmaTiling::kMaxSplit ||
      t.split * t.turns() > ceil_div<int64_t>(work.k, kChunkK)) {
    return "K is split over eight blocks at most, with a chunk for each turn";
  }
  if (work.groups || t.clusters != tile_count(work, t))
    return "split K takes a cluster for each tile of a dense product";
  return t.inbox_bytes() > t.ring_bytes(t.stages(0)) ? "the blocks' sums need more shared memory" : "";
}

std::vector<Candidate<WgmmaTiling>> wgmma_candidates(const Workload& work, const Target& target) {
  std::vector<Candidate<WgmmaTiling>> candidates;
  if (!wgmma_obstacle(work).empty()) return candidates;
  auto consider = [&](WgmmaTiling t) {
    const int resident = resident_clusters(t.split, target);
    const double tiles = tile_count(work, t);
    if (t.split > 1 && tiles > resident * (t.split == 2 ? 3 : 1)) return;  // Later waves start from cold.
    t.clusters = work.groups ? resident : t.split > 1 ? tiles : std::min<double>(tiles, resident);
    if (obstacle(work, t, target).empty()) candidates.push_back({t, microseconds(work, t, target)});
  };
  for (auto [tokens, warpgroups] : kCompiled) {
    for (int split = 1; split <= WgmmaTiling::kMaxSplit; ++split) consider({tokens, warpgroups, split, 0});
  }
  return fastest_first(std::move(candidates));
}

}  // namespace nvfp4
