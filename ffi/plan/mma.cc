// Tilings of the mma kernel.
#include "plan/model.h"

namespace nvfp4 {
namespace {

constexpr int kTileN = MmaTiling::kTileN;
constexpr int kReservedBytes = 1024;  // Of shared memory, which CUDA keeps for each block.

// Microseconds. A step is one warp's shape on one chunk of one tile.
constexpr double kLaunch = 2.12, kRowLaunch = 1.5;
constexpr double kBlockWarp = 0.005;  // A block waits for its slowest warp.
constexpr double kGroupTable = 2.5, kFindRow = 1.0;
constexpr double kUnpackStep = 0.207;     // Of a quarter of an SM.
constexpr double kMultiplyStep = 0.036;   // Likewise, for each term of 8 rows of x.
constexpr double kStepLatency = 0.71;     // Of a warp that nothing holds up.
constexpr double kLoadChunkRow = 0.0051;  // To bring 512 bytes of x to a warp.
constexpr double kNextIteration = 0.1;    // To change to the next chunk of x.
constexpr double kStoreRow = 0.0048;      // For each row of each tile.
constexpr double kBetweenPasses = 0.64;   // Other blocks on the SM fill it.
constexpr double kClusterReduction = 0.15, kExchangeRow = 0.055;
constexpr double kReadRate = 33.5e3;  // Bytes, for each SM.

// Loads of weights wait in L1, which is what shared memory leaves. 16 warps need this much of it.
constexpr double kCacheWanted = 64 << 10, kSlowdownWithoutCache = 0.32;

int64_t n_tiles(const ProblemShape& shape) { return shape.n_tiles(kTileN); }

int results(const ProblemShape& shape) { return 1 + (shape.result_n[1] > 0) + (shape.result_n[2] > 0); }

int shared_bytes(const ProblemShape& shape, const MmaTiling& t) {
  return t.shared_bytes(shape.x_type, shape.groups, shape.forms);
}

// Whether all clusters share the tiles of M, which only the device can count. Otherwise each has its own
// clusters.
bool is_grouped(const ProblemShape& shape, const MmaTiling& t) { return shape.groups && !t.terms; }

// The rows of the result, for a tiling whose blocks each own one.
int64_t result_rows(const ProblemShape& shape) {
  return shape.combined_terms ? shape.combined_tokens : shape.m;
}

// The most tiles that a cluster gets, unless the product is_grouped.
int64_t most_tiles(const ProblemShape& shape, const MmaTiling& t) {
  if (results(shape) == 1) return ceil_div(n_tiles(shape), t.clusters);
  ResultTiles tiles = {};
  for (int i = 0; i < kMaxWeights; ++i) tiles[i] = ceil_div(shape.result_n[i], kTileN);
  const ResultTiles clusters = share_clusters(tiles, t.clusters);
  uint32_t most = 0;
  for (int i = 0; i < results(shape); ++i) most = std::max(most, ceil_div(tiles[i], clusters[i]));
  return most;
}

double microseconds(const ProblemShape& shape, const MmaTiling& t, const Device& device) {
  const int terms = terms_of(shape.x_type), n_warps = t.warps / t.k_warps;
  const bool grouped = is_grouped(shape, t);
  const double m_count = t.terms ? result_rows(shape) : m_tiles(shape, t.tile_m);
  const double share = n_tiles(shape) * (grouped ? m_count : 1) / t.clusters;
  const double tiles = grouped ? std::ceil(share) : most_tiles(shape, t);
  const double blocks = std::ceil(t.clusters * t.split_k * (grouped ? 1 : m_count) / device.sm_count);
  const double changes_of_group =
      grouped && 8 * m_count > t.clusters ? std::min(tiles - 1, tiles / n_tiles(shape)) : 0;
  const double passes = std::ceil(tiles / t.pass_tiles) + changes_of_group;

  // The first block of a cluster has the most chunks.
  const int chunk_warps = t.k_warps / std::max(t.terms, 1);
  const int64_t chunks = ceil_div(shape.k, kChunkK), k_iterations = ceil_div(chunks, t.split_k * chunk_warps);
  const int64_t last_iteration =
      std::min<int64_t>(chunk_warps, chunks - (k_iterations - 1) * t.split_k * chunk_warps);
  const double own_chunks =
      ((k_iterations - 1) * chunk_warps + last_iteration) * (t.terms > 1 ? shape.combined_terms : 1);

  const double sm_tiles = grouped || blocks == 1 ? blocks * tiles : std::ceil(blocks * share);
  // In a block of several warps to a quarter of the SM, each quarter gets the same chunks of every tile.
  const int quarters = t.warps > 4 ? std::min(t.k_warps, 4) : 1;
  const double issued_chunks = std::ceil(own_chunks / quarters) * quarters;
  const double issue =
      sm_tiles * issued_chunks / 4 * (kUnpackStep + kMultiplyStep * ceil_div(t.tile_m, 8) * terms);
  const double latency = k_iterations * passes * std::ceil(tiles / passes / n_warps - 0.01) * kStepLatency;
  const double resident =
      std::min<double>(blocks, MmaTiling::resident_warps(t.tile_m, shape.x_type) / t.warps);
  const double cache =
      device.shared_memory + kReservedBytes - resident * (shared_bytes(shape, t) + kReservedBytes);
  const double starved = std::max(0.0, 1 - cache / kCacheWanted) * resident * t.warps / 16;
  ProblemShape read = shape;  // Single rows each read their own matrix.
  if (t.terms && shape.groups)
    read.ragged = false, read.groups = m_count * std::max<int64_t>(shape.combined_terms, 1);
  const double main_loop = overlapped(4, {issue, latency, read_microseconds(read, device, kReadRate)});

  const double rows = (t.terms ? 1 : std::min<double>(t.tile_m, shape.m / m_count)) * terms;
  const double x_chunks = blocks * passes * own_chunks * std::min<double>(n_warps, tiles);
  return (t.terms ? kRowLaunch : kLaunch) + t.warps * kBlockWarp +
         (grouped        ? kGroupTable
          : shape.groups ? kFindRow
                         : 0) +
         main_loop * (1 + kSlowdownWithoutCache * starved) + x_chunks * rows * kLoadChunkRow +
         blocks * tiles * t.tile_m * kStoreRow + (k_iterations - 1) * passes * kNextIteration +
         (passes - 1) * kBetweenPasses / blocks +
         (t.split_k - 1) * (kClusterReduction + t.tile_m * kExchangeRow) +
         (t.terms ? 0 : combine_microseconds(shape, device));
}

// Fills the GPU with `blocks` an SM, in passes that are as long as shared memory allows, and even.
MmaTiling completed(const ProblemShape& shape, MmaTiling t, int blocks, const Device& device) {
  const bool grouped = is_grouped(shape, t);
  const int64_t m_count = grouped ? 1 : t.terms ? result_rows(shape) : ceil_div(shape.m, t.tile_m);
  t.clusters = std::clamp<int64_t>(device.sm_count * blocks / t.split_k / m_count, results(shape),
                                   n_tiles(shape) * (grouped ? shape.m : 1));

  const int room = (device.shared_memory + kReservedBytes) / blocks - kReservedBytes;
  t.pass_tiles = t.max_pass_tiles();
  while (t.pass_tiles && shared_bytes(shape, t) > room) --t.pass_tiles;
  if (t.pass_tiles && !grouped) {
    const int64_t tiles = most_tiles(shape, t);
    t.pass_tiles = ceil_div(tiles, ceil_div(tiles, t.pass_tiles));
  }
  return t;
}

bool is_power_of_two(int value) { return value > 0 && !(value & (value - 1)); }

// Why the kernel for single rows cannot run this tiling, or "".
std::string row_obstacle(const ProblemShape& shape, const MmaTiling& t) {
  // Rows are the grid's second dimension. So few also let the sizes of all groups add up in 32 bits.
  if (std::max(shape.m, shape.combined_tokens) > (shape.groups ? 65535 : 1))
    return "there are too many rows for a block each";
  if (shape.x_type == DType::kF32 || (shape.x_type == DType::kF16 && shape.forms & kNorm))
    return "a single row must be bfloat16, or float16 with no norm";
  if (shape.n_tiles(kTileN) * kTileN != shape.n) return "a single row needs whole tiles";
  if (t.k_warps < 4) return "a single row needs four warps along K";
  const bool sums = shape.forms == kCombine && is_power_of_two(t.terms) && shape.combined_terms <= t.terms &&
                    t.terms <= t.k_warps;
  if (shape.forms & kCombine ? !sums : t.terms != 1)
    return "it sums terms itself only with a warp for each, and no other form";
  return "";
}

}  // namespace

template <>
std::string shape_obstacle<MmaTiling>(const ProblemShape& shape) {
  return tensor_core_obstacle(shape, MmaTiling::kStepK);
}

std::string obstacle(const ProblemShape& shape, const MmaTiling& t, const Device& device) {
  if (auto cause = shape_obstacle<MmaTiling>(shape); !cause.empty()) return cause;
  if (device.capability < 80) return "it needs compute capability 8.0 or higher";
  if (!is_power_of_two(t.tile_m) || (t.tile_m == 1) != (t.terms != 0) ||
      t.tile_m > MmaTiling::max_tile_m(shape.x_type)) {
    return "no kernel takes that tile_m";
  }
  if (!is_power_of_two(t.warps) || !is_power_of_two(t.k_warps) || t.k_warps > t.warps ||
      t.warps > MmaTiling::resident_warps(t.tile_m, shape.x_type)) {
    return "no block has those warps";
  }
  if (auto cause = t.terms ? row_obstacle(shape, t) : ""; !cause.empty()) return cause;
  if (t.pass_tiles < 1 || t.pass_tiles > t.max_pass_tiles()) return "a pass has no tile, or too many";
  if (t.clusters < results(shape) || t.clusters > 65535 ||
      (!is_grouped(shape, t) && t.clusters > n_tiles(shape))) {
    return "every cluster must have a tile, and every result a cluster";
  }
  const bool one_pass = !is_grouped(shape, t) && most_tiles(shape, t) <= t.pass_tiles;
  if (t.terms && !one_pass) return "a block that owns a row takes one pass";
  if (t.split_k != 1 && !(t.split_k == 2 && device.capability == 90 && one_pass && !t.terms)) {
    return "K is split over two blocks at most, on SM90, in one pass";
  }
  return shared_bytes(shape, t) > device.shared_memory ? "it needs more shared memory" : "";
}

template <>
std::vector<Candidate<MmaTiling>> candidates<MmaTiling>(const ProblemShape& shape, const Device& device) {
  std::vector<Candidate<MmaTiling>> found;
  if (!shape_obstacle<MmaTiling>(shape).empty()) return found;
  const int64_t chunks = ceil_div(shape.k, kChunkK);
  const auto add = [&](const MmaTiling& start) {
    // Where shared memory is small, fewer blocks may be all that fit.
    for (int blocks = MmaTiling::resident_warps(start.tile_m, shape.x_type) / start.warps; blocks;
         blocks /= 2) {
      const MmaTiling tiling = completed(shape, start, blocks, device);
      if (obstacle(shape, tiling, device).empty())
        return found.push_back({tiling, microseconds(shape, tiling, device)});
    }
  };
  for (int tile_m = 2; tile_m <= MmaTiling::max_tile_m(shape.x_type) && tile_m <= 2 * shape.m; tile_m *= 2) {
    // Eight rows cost an MMA no more than two, so fewer only serve to save shared memory.
    if (!shape.groups && tile_m < std::min<int64_t>(shape.m, 8)) continue;
    for (int warps = MmaTiling::resident_warps(tile_m, shape.x_type); warps >= 4; warps /= 2) {
      for (int k_warps = 1; k_warps <= warps; k_warps *= 2) {
        for (int split_k = 1; split_k <= 2 && k_warps * split_k < 2 * chunks; ++split_k) {
          add({tile_m, warps, k_warps, 0, split_k, 0, 0});
        }
      }
    }
  }
  int terms = 1;
  while (terms < std::min<int64_t>(shape.combined_terms, 32)) terms *= 2;
  for (int warps = 16; warps >= 4; warps /= 2) {
    for (int k_warps = std::max(terms, 4); k_warps <= warps; k_warps *= 2) {
      if (k_warps == 4 || k_warps / terms < 2 * chunks) add({1, warps, k_warps, 0, 1, 0, terms});
    }
  }
  return fastest_first(std::move(found));
}

}  // namespace nvfp4
