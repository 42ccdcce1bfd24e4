#include "plan/model.h"

namespace nvfp4 {
namespace {

// How many groups have rows. A dense product counts as one.
double busy_groups(const ProblemShape& shape) {
  if (!shape.ragged) return std::max<int64_t>(shape.groups, 1);
  return -shape.groups * std::expm1(-double(shape.m) / shape.groups);
}

}  // namespace

std::string tensor_core_obstacle(const ProblemShape& shape, int step_k) {
  using std::to_string;
  if (shape.k % step_k) return "K = " + to_string(shape.k) + " is not a multiple of " + to_string(step_k);
  if (shape.groups > kMaxGroups)
    return to_string(shape.groups) + " groups are more than " + to_string(kMaxGroups);
  if (std::min({shape.m, shape.n, shape.k}) < 1 || shape.groups < 0) return "the product is empty";

  // Rows, columns, tiles and a matrix's blocks are counted in 32 bits, with room to round up. No tile is
  // smaller than 2 x 16.
  constexpr int64_t kLimit = int64_t{1} << 29;
  const bool fits =
      std::max({shape.m, shape.n, shape.k}) <= kLimit && shape.groups * shape.n <= kLimit &&
      (shape.n + 512) * (shape.k / 16) <= 7 * kLimit &&
      (shape.groups ? shape.m / 2 + shape.groups : shape.m / 8 + 1) * (shape.n / 16 + 1) <= 8 * kLimit - 1;
  return fits ? "" : "the product has too many rows, columns or tiles for 32-bit counters";
}

double m_tiles(const ProblemShape& shape, int tile_m) {
  if (!shape.ragged) return busy_groups(shape) * std::ceil(shape.m / busy_groups(shape) / tile_m);
  // A group's size is nearly normal. Add up the chances that it needs a second tile, a third, and so on.
  const double mean = double(shape.m) / shape.groups, deviation = std::sqrt(mean);
  const double certain = std::max(0.0, std::floor((mean - 5 * deviation) / tile_m));
  double further = certain;
  for (double full = certain + 1; full * tile_m < mean + 5 * deviation; ++full) {
    further += std::erfc((full * tile_m + 0.5 - mean) / (deviation * std::sqrt(2.0))) / 2;
  }
  return busy_groups(shape) + shape.groups * further;
}

double read_microseconds(const ProblemShape& shape, const Device& device, double rate) {
  return busy_groups(shape) * shape.n * shape.k * kChunkRowBytes / kChunkK / (rate * device.sm_count);
}

// A cluster stays within a GPC, of about 16 SMs, and on an H200 an eleventh of
// the SMs take no cluster of more than two.
int resident_clusters(int blocks, const Device& device) {
  if (blocks <= 2) return std::max(device.sm_count / blocks, 1);
  const int sms = device.sm_count * 10 / 11;
  return sms / 16 * (16 / blocks) + sms % 16 / blocks;
}

double combine_microseconds(const ProblemShape& shape, const Device& device) {
  constexpr double kLaunch = 1.9, kBytes = 30e3;
  return shape.forms & kCombine ? kLaunch + shape.m * shape.n * sizeof(float) / (kBytes * device.sm_count)
                                : 0;
}

double dequantize_microseconds(const ProblemShape& shape, const Device& device) {
  constexpr double kLaunches = 6;
  constexpr double kBytes = 30e3, kMultiplyAdds = 2.85e6;  // Rates are for an SM and a microsecond.
  const double weights = double(shape.n) * shape.k / device.sm_count, bytes = weights * size_of(shape.x_type);
  const double expand = read_microseconds(shape, device, kBytes) + bytes / kBytes;
  return kLaunches + expand +
         overlapped(4, {bytes / kBytes, weights * shape.m * terms_of(shape.x_type) / kMultiplyAdds});
}

}  // namespace nvfp4
