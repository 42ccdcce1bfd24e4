// Tilings of the mma kernel.
#include "plan/model.h"

namespace nvfp4 {
namespace {

constexpr int kTileRows = MmaTiling::kTileRows;
constexpr int kReservedBytes = 1024;  // Of shared memory, which CUDA keeps for each block.

// Microseconds. A step is one warp's work on one chunk of one tile.
constexpr double kLaunch = 2.12;
constexpr double kBlockWarp = 0.005;  // A block waits for its slowest warp.
constexpr double kGroupTable = 2.5;
constexpr double kUnpackStep = 0.207;     // Of a quarter of an SM.
constexpr double kMultiplyStep = 0.036;   // Likewise, for each term of 8 tokens.
constexpr double kStepLatency = 0.71;     // Of a warp that nothing holds up.
constexpr double kChunkOfToken = 0.0051;  // To bring 512 bytes of x to a warp.
constexpr double kNextSweep = 0.1;        // To change to the next chunk of x.
constexpr double kFinishToken = 0.0048;   // For each tile.
constexpr double kBetweenPasses = 0.64;   // Other blocks on the SM fill it.
constexpr double kPairExchange = 0.22;
constexpr double kReadRate = 33.5e3;  // Bytes, for each SM.

// Requests for weights wait in L1, which is what shared memory leaves. 16 warps need this much of it.
constexpr double kCacheWanted = 64 << 10, kSlowdownWithoutCache = 0.32;

int64_t row_tiles(const Workload& work) { return ceil_div<int64_t>(work.n, kTileRows); }

double microseconds(const Workload& work, const MmaTiling& t, const Target& target) {
  const int terms = terms_of(work.x_type), tile_warps = t.warps / t.k_warps;
  const double token_count = token_tiles(work, t.tokens);
  const double share = row_tiles(work) * (work.groups ? token_count : 1) / t.clusters,
               tiles = std::ceil(share);
  const double blocks = std::ceil(t.clusters * t.split * (work.groups ? 1 : token_count) / target.sm_count);
  const double changes_of_group = work.groups ? std::min(tiles - 1, tiles / row_tiles(work)) : 0;
  const double passes = std::ceil(tiles / t.pass_tiles) + changes_of_group;

  // The first block of a cluster has the most chunks.
  const int64_t chunks = ceil_div<int64_t>(work.k, kChunkK),
                sweeps = ceil_div<int64_t>(chunks, t.split * t.k_warps);
  const int64_t last_sweep = std::min<int64_t>(t.k_warps, chunks - (sweeps - 1) * t.split * t.k_warps);
  const double own_chunks = (sweeps - 1) * t.k_warps + last_sweep;

  const double sm_tiles = work.groups ? blocks * tiles : std::ceil(blocks * share);
  // In a block of several warps to a quarter of the SM, each quarter gets the same chunks of every tile.
  const int quarters = t.warps > 4 ? std::min(t.k_warps, 4) : 1;
  const double issued_chunks = std::ceil(own_chunks / quarters) * quarters;
  const double issue =
      sm_tiles * issued_chunks / 4 * (kUnpackStep + kMultiplyStep * ceil_div(t.tokens, 8) * terms);
  const double latency = sweeps * passes * std::ceil(tiles / passes / tile_warps - 0.01) * kStepLatency;
  const double resident =
      std::min<double>(blocks, MmaTiling::resident_warps(t.tokens, work.x_type) / t.warps);
  const double cache = target.shared_memory + kReservedBytes -
                       resident * (t.shared_bytes(work.x_type, work.groups) + kReservedBytes);
  const double starved = std::max(0.0, 1 - cache / kCacheWanted) * resident * t.warps / 16;
  const double main_loop = overlapped(4, {issue, latency, read_microseconds(work, target, kReadRate)});

  const double tokens = std::min<double>(t.tokens, work.m / token_count) * terms;
  const double x_chunks = blocks * passes * own_chunks * std::min<double>(tile_warps, tiles);
  return kLaunch + t.warps * kBlockWarp + (work.groups ? kGroupTable : 0) +
         main_loop * (1 + kSlowdownWithoutCache * starved) + x_chunks * tokens * kChunkOfToken +
         blocks * tiles * t.tokens * kFinishToken + (sweeps - 1) * passes * kNextSweep +
         (passes - 1) * kBetweenPasses / blocks + (t.split - 1) * kPairExchange;
}

// Fills the GPU with `blocks` an SM, in passes that are as long as shared memory allows, and even.
MmaTiling completed(const Workload& work, MmaTiling t, int blocks, const Target& target) {
  const int64_t token_count = work.groups ? 1 : ceil_div<int64_t>(work.m, t.tokens);
  const int64_t most_tiles = row_tiles(work) * (work.groups ? work.m : 1);
  t.clusters = std::clamp<int64_t>(target.sm_count * blocks / t.split / token_count, 1, most_tiles);

  const int room = (target.shared_memory + kReservedBytes) / blocks - kReservedBytes;
  t.pass_tiles = 2 * t.warps;
  while (t.pass_tiles && t.shared_bytes(work.x_type, work.groups) > room) --t.pass_tiles;
  if (t.pass_tiles && !work.groups) {
    const int64_t tiles = ceil_div<int64_t>(row_tiles(work), t.clusters);
    t.pass_tiles = ceil_div(tiles, ceil_div<int64_t>(tiles, t.pass_tiles));
  }
  return t;
}

bool is_power_of_two(int value) { return value > 0 && !(value & (value - 1)); }

}  // namespace

std::string mma_obstacle(const Workload& work) { return shape_obstacle(work, MmaTiling::kStepK); }

std::string obstacle(const Workload& work, const MmaTiling& t, const Target& target) {
  if (auto cause = mma_obstacle(work); !cause.empty()) return cause;
  if (target.capability < 80) return "it needs compute capability 8.0 or higher";
  if (!is_power_of_two(t.tokens) || t.tokens < 2 || t.tokens > MmaTiling::max_tokens(work.x_type)) {
    return "no kernel takes that many tokens";
  }
  if (!is_power_of_two(t.warps) || !is_power_of_two(t.k_warps) || t.k_warps > t.warps ||
      t.warps > MmaTiling::resident_warps(t.tokens, work.x_type)) {
    return "no block has those warps";
  }
  if (t.pass_tiles < 1 || t.pass_tiles > 2 * t.warps)
    return "a pass must have from one tile to a row a thread";
  if (t.clusters < 1 || t.clusters > 65535 || (!work.groups && t.clusters > row_tiles(work))) {
    return "every cluster must have a tile";
  }
  const bool one_pass = !work.groups && ceil_div<int64_t>(row_tiles(work), t.clusters) <= t.pass_tiles;
  if (t.split != 1 && !(t.split == 2 && target.capability == 90 && one_pass)) {
    return "K is split over two blocks at most, on SM90, in one pass";
  }
  return t.shared_bytes(work.x_type, work.groups) > target.shared_memory ? "it needs more shared memory" : "";
}

std::vector<Candidate<MmaTiling>> mma_candidates(const Workload& work, const Target& target) {
  std::vector<Candidate<MmaTiling>> candidates;
  if (!mma_obstacle(work).empty()) return candidates;
  const int64_t chunks = ceil_div<int64_t>(work.k, kChunkK);
  for (int tokens = 2; tokens <= MmaTiling::max_tokens(work.x_type) && tokens <= 2 * work.m; tokens *= 2) {
    // Eight tokens cost an MMA no more than two, so fewer only serve to save shared memory.
    if (!work.groups && tokens < std::min<int64_t>(work.m, 8)) continue;
    const int resident_warps = MmaTiling::resident_warps(tokens, work.x_type);
    for (int warps = resident_warps; warps >= 4; warps /= 2) {
      for (int k_warps = 1; k_warps <= warps; k_warps *= 2) {
        for (int split = 1; split <= 2 && k_warps * split < 2 * chunks; ++split) {
          // Where shared memory is small, fewer blocks may be all that fit.
          for (int blocks = resident_warps / warps; blocks; blocks /= 2) {
            const MmaTiling tiling = completed(work, {tokens, warps, k_warps, 0, split, 0}, blocks, target);
            if (!obstacle(work, tiling, target).empty()) continue;
            candidates.push_back({tiling, microseconds(work, tiling, target)});
            break;
          }
        }
      }
    }
  }
  return fastest_first(std::move(candidates));
}

}  // namespace nvfp4
