// Tilings of the mma kernel.
#include "plan/model.h"

namespace nvfp4 {
namespace {

constexpr int kTileN = MmaTiling::kTileN;
constexpr int kReservedBytes = 1024;  // Of shared memory, which CUDA keeps for each block.

// Microseconds. A step is one warp's shape on one chunk of one tile.
constexpr double kLaunch = 2.12;
constexpr double kBlockWarp = 0.005;  // A block waits for its slowest warp.
constexpr double kGroupTable = 2.5;
constexpr double kUnpackStep = 0.207;     // Of a quarter of an SM.
constexpr double kMultiplyStep = 0.036;   // Likewise, for each term of 8 rows of x.
constexpr double kStepLatency = 0.71;     // Of a warp that nothing holds up.
constexpr double kLoadChunkRow = 0.0051;  // To bring 512 bytes of x to a warp.
constexpr double kNextIteration = 0.1;    // To change to the next chunk of x.
constexpr double kStoreRow = 0.0048;      // For each row of each tile.
constexpr double kBetweenPasses = 0.64;   // Other blocks on the SM fill it.
constexpr double kClusterReduction = 0.22;
constexpr double kReadRate = 33.5e3;  // Bytes, for each SM.

// Loads of weights wait in L1, which is what shared memory leaves. 16 warps need this much of it.
constexpr double kCacheWanted = 64 << 10, kSlowdownWithoutCache = 0.32;

int64_t n_tiles(const ProblemShape& shape) { return ceil_div(shape.n, kTileN); }

double microseconds(const ProblemShape& shape, const MmaTiling& t, const Device& device) {
  const int terms = terms_of(shape.x_type), n_warps = t.warps / t.k_warps;
  const double m_count = m_tiles(shape, t.tile_m);
  const double share = n_tiles(shape) * (shape.groups ? m_count : 1) / t.clusters, tiles = std::ceil(share);
  const double blocks = std::ceil(t.clusters * t.split_k * (shape.groups ? 1 : m_count) / device.sm_count);
  const double changes_of_group = shape.groups ? std::min(tiles - 1, tiles / n_tiles(shape)) : 0;
  const double passes = std::ceil(tiles / t.pass_tiles) + changes_of_group;

  // The first block of a cluster has the most chunks.
  const int64_t chunks = ceil_div(shape.k, kChunkK), k_iterations = ceil_div(chunks, t.split_k * t.k_warps);
  const int64_t last_iteration =
      std::min<int64_t>(t.k_warps, chunks - (k_iterations - 1) * t.split_k * t.k_warps);
  const double own_chunks = (k_iterations - 1) * t.k_warps + last_iteration;

  const double sm_tiles = shape.groups ? blocks * tiles : std::ceil(blocks * share);
  // In a block of several warps to a quarter of the SM, each quarter gets the same chunks of every tile.
  const int quarters = t.warps > 4 ? std::min(t.k_warps, 4) : 1;
  const double issued_chunks = std::ceil(own_chunks / quarters) * quarters;
  const double issue =
      sm_tiles * issued_chunks / 4 * (kUnpackStep + kMultiplyStep * ceil_div(t.tile_m, 8) * terms);
  const double latency = k_iterations * passes * std::ceil(tiles / passes / n_warps - 0.01) * kStepLatency;
  const double resident =
      std::min<double>(blocks, MmaTiling::resident_warps(t.tile_m, shape.x_type) / t.warps);
  const double cache = device.shared_memory + kReservedBytes -
                       resident * (t.shared_bytes(shape.x_type, shape.groups) + kReservedBytes);
  const double starved = std::max(0.0, 1 - cache / kCacheWanted) * resident * t.warps / 16;
  const double main_loop = overlapped(4, {issue, latency, read_microseconds(shape, device, kReadRate)});

  const double rows = std::min<double>(t.tile_m, shape.m / m_count) * terms;
  const double x_chunks = blocks * passes * own_chunks * std::min<double>(n_warps, tiles);
  return kLaunch + t.warps * kBlockWarp + (shape.groups ? kGroupTable : 0) +
         main_loop * (1 + kSlowdownWithoutCache * starved) + x_chunks * rows * kLoadChunkRow +
         blocks * tiles * t.tile_m * kStoreRow + (k_iterations - 1) * passes * kNextIteration +
         (passes - 1) * kBetweenPasses / blocks + (t.split_k - 1) * kClusterReduction;
}

// Fills the GPU with `blocks` an SM, in passes that are as long as shared memory allows, and even.
MmaTiling completed(const ProblemShape& shape, MmaTiling t, int blocks, const Device& device) {
  const int64_t m_count = shape.groups ? 1 : ceil_div(shape.m, t.tile_m);
  const int64_t most_tiles = n_tiles(shape) * (shape.groups ? shape.m : 1);
  t.clusters = std::clamp<int64_t>(device.sm_count * blocks / t.split_k / m_count, 1, most_tiles);

  const int room = (device.shared_memory + kReservedBytes) / blocks - kReservedBytes;
  t.pass_tiles = 2 * t.warps;
  while (t.pass_tiles && t.shared_bytes(shape.x_type, shape.groups) > room) --t.pass_tiles;
  if (t.pass_tiles && !shape.groups) {
    const int64_t tiles = ceil_div(n_tiles(shape), t.clusters);
    t.pass_tiles = ceil_div(tiles, ceil_div(tiles, t.pass_tiles));
  }
  return t;
}

bool is_power_of_two(int value) { return value > 0 && !(value & (value - 1)); }

}  // namespace

template <>
std::string shape_obstacle<MmaTiling>(const ProblemShape& shape) {
  return tensor_core_obstacle(shape, MmaTiling::kStepK);
}

std::string obstacle(const ProblemShape& shape, const MmaTiling& t, const Device& device) {
  if (auto cause = shape_obstacle<MmaTiling>(shape); !cause.empty()) return cause;
  if (device.capability < 80) return "it needs compute capability 8.0 or higher";
  if (!is_power_of_two(t.tile_m) || t.tile_m < 2 || t.tile_m > MmaTiling::max_tile_m(shape.x_type)) {
    return "no kernel takes that tile_m";
  }
  if (!is_power_of_two(t.warps) || !is_power_of_two(t.k_warps) || t.k_warps > t.warps ||
      t.warps > MmaTiling::resident_warps(t.tile_m, shape.x_type)) {
    return "no block has those warps";
  }
  if (t.pass_tiles < 1 || t.pass_tiles > 2 * t.warps)
    return "a pass must have from one tile to one n a thread";
  if (t.clusters < 1 || t.clusters > 65535 || (!shape.groups && t.clusters > n_tiles(shape))) {
    return "every cluster must have a tile";
  }
  const bool one_pass = !shape.groups && ceil_div(n_tiles(shape), t.clusters) <= t.pass_tiles;
  if (t.split_k != 1 && !(t.split_k == 2 && device.capability == 90 && one_pass)) {
    return "K is split over two blocks at most, on SM90, in one pass";
  }
  return t.shared_bytes(shape.x_type, shape.groups) > device.shared_memory ? "it needs more shared memory"
                                                                           : "";
}

template <>
std::vector<Candidate<MmaTiling>> candidates<MmaTiling>(const ProblemShape& shape, const Device& device) {
  std::vector<Candidate<MmaTiling>> found;
  if (!shape_obstacle<MmaTiling>(shape).empty()) return found;
  const int64_t chunks = ceil_div(shape.k, kChunkK);
  for (int tile_m = 2; tile_m <= MmaTiling::max_tile_m(shape.x_type) && tile_m <= 2 * shape.m; tile_m *= 2) {
    // Eight rows cost an MMA no more than two, so fewer only serve to save shared memory.
    if (!shape.groups && tile_m < std::min<int64_t>(shape.m, 8)) continue;
    const int resident_warps = MmaTiling::resident_warps(tile_m, shape.x_type);
    for (int warps = resident_warps; warps >= 4; warps /= 2) {
      for (int k_warps = 1; k_warps <= warps; k_warps *= 2) {
        for (int split_k = 1; split_k <= 2 && k_warps * split_k < 2 * chunks; ++split_k) {
          // Where shared memory is small, fewer blocks may be all that fit.
          for (int blocks = resident_warps / warps; blocks; blocks /= 2) {
            const MmaTiling tiling =
                completed(shape, {tile_m, warps, k_warps, 0, split_k, 0}, blocks, device);
            if (!obstacle(shape, tiling, device).empty()) continue;
            found.push_back({tiling, microseconds(shape, tiling, device)});
            break;
          }
        }
      }
    }
  }
  return fastest_first(std::move(found));
}

}  // namespace nvfp4
