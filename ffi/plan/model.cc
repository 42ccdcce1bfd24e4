#include "plan/model.h"

namespace nvfp4 {
namespace {

double busy_groups(const Workload& work) {
  return work.groups ? -work.groups * std::expm1(-double(work.m) / work.groups) : 1;
}

}  // namespace

std::string shape_obstacle(const Workload& work, int step_k) {
  using std::to_string;
  if (work.k % step_k) return "K = " + to_string(work.k) + " is not a multiple of " + to_string(step_k);
  if (work.groups > kMaxGroups)
    return to_string(work.groups) + " groups are more than " + to_string(kMaxGroups);
  if (std::min({work.m, work.n, work.k}) < 1 || work.groups < 0) return "the product is empty";

  // Rows, columns and tiles are counted in 32 bits, with room to round up. No tile is smaller than 2 x 16.
  constexpr int64_t kLimit = int64_t{1} << 29;
  const bool fits =
      std::max({work.m, work.n, work.k}) <= kLimit && work.groups * work.n <= kLimit &&
      (work.groups ? work.m / 2 + work.groups : work.m / 8 + 1) * (work.n / 16 + 1) <= 8 * kLimit - 1;
  return fits ? "" : "the product has too many rows, columns or tiles for 32-bit counters";
}

double token_tiles(const Workload& work, int tokens) {
  if (!work.groups) return ceil_div<int64_t>(work.m, tokens);
  // A group's size is nearly normal. Add up the chances that it needs a second tile, a third, and so on.
  const double mean = double(work.m) / work.groups, deviation = std::sqrt(mean);
  const double certain = std::max(0.0, std::floor((mean - 5 * deviation) / tokens));
  double further = certain;
  for (double full = certain + 1; full * tokens < mean + 5 * deviation; ++full) {
    further += std::erfc((full * tokens + 0.5 - mean) / (deviation * std::sqrt(2.0))) / 2;
  }
  return busy_groups(work) + work.groups * further;
}

double read_microseconds(const Workload& work, const Target& target, double rate) {
  return busy_groups(work) * work.n * work.k * kChunkRowBytes / kChunkK / (rate * target.sm_count);
}

double dequantize_microseconds(const Workload& work, const Target& target) {
  constexpr double kLaunches = 6;
  constexpr double kBytes = 30e3, kMultiplyAdds = 2.85e6;  // Rates are for an SM and a microsecond.
  const double weights = double(work.n) * work.k / target.sm_count, bytes = weights * size_of(work.x_type);
  const double expand = read_microseconds(work, target, kBytes) + bytes / kBytes;
  return kLaunches + expand +
         overlapped(4, {bytes / kBytes, weights * work.m * terms_of(work.x_type) / kMultiplyAdds});
}

}  // namespace nvfp4
