// Cuts a product into tasks, each a block of rows by a range of columns. A sum is never split, so the threads
// need no reduction.
#include "kernels/cpu/cpu.h"

#include <algorithm>
#include <cstdlib>

#include "kernels/cpu/elements.h"

namespace nvfp4::cpu {
namespace {

// Work is counted in multiply-adds, and decoding a weight costs about as much as this many.
constexpr int kDecodeWork = 3;
// About 15 microseconds: less is not worth waking a thread for.
constexpr double kThreadWork = 750e3;
// With several tasks each, threads that start late or run slowly still end together.
constexpr int kTasksPerThread = 8;

constexpr size_t kAlignment = kMostLanes * sizeof(float);

// Cuts each group's rows into blocks that are as equal as can be.
std::vector<RowBlock> row_blocks(const MatmulProblem& p) {
  std::vector<RowBlock> blocks;
  const int groups = std::max(p.groups, 1);
  for (int64_t group = 0, top = 0; group < groups; ++group) {
    const int64_t size = p.group_sizes ? load<int32_t>(p.group_sizes, group) : p.m / groups;
    for (const int64_t end = std::min(top + size, p.m); top < end; top = blocks.back().rows.end) {
      blocks.push_back({{top, top + ceil_div(end - top, ceil_div(end - top, kBlockM))}, group});
    }
  }
  return blocks;
}

// x is [m, depth] and the result [m, columns]. A task's width is a multiple of `tile_width`.
bool run(const MatmulProblem& p, const Kernel& kernel, int64_t depth, int64_t columns, int tile_width,
         const ThreadPool& pool) {
  const std::vector<RowBlock> blocks = row_blocks(p);
  const int64_t count = blocks.size(), grouped_rows = count ? blocks.back().rows.end : 0;
  const int64_t row_bytes = columns * size_of(p.epilogue.y_type);
  memset(static_cast<char*>(p.epilogue.y) + grouped_rows * row_bytes, 0, (p.m - grouped_rows) * row_bytes);
  if (!count) return true;

  const double work = double(columns) * depth * (grouped_rows + kDecodeWork * count);
  const int64_t wanted = std::clamp<double>(work / kThreadWork, 1, std::max<int64_t>(pool.size, 1));
  const int64_t width =
      tile_width * ceil_div(columns, tile_width * ceil_div(wanted > 1 ? wanted * kTasksPerThread : 1, count));
  const int64_t ranges = ceil_div(columns, width), tasks = count * ranges, threads = std::min(wanted, tasks);

  // Each thread packs the rows that it needs itself, which leaves them in its own cache.
  int64_t height = 0;
  for (const RowBlock& block : blocks) height = std::max(height, block.rows.size());
  const int64_t x_floats = height * ceil_div(depth, kStepK) * kStepK,
                floats = x_floats + height * kPanelN * kMostLanes;
  const std::unique_ptr<float, decltype(&free)> memory(
      static_cast<float*>(aligned_alloc(kAlignment, threads * floats * sizeof(float))), free);
  if (!memory) return false;
  std::vector<const RowBlock*> packed(threads);

  parallel_for(pool, threads, tasks, [&](int thread, int64_t task) {
    const RowBlock& block = blocks[task / ranges];
    const int64_t column = task % ranges * width;
    float* const x = memory.get() + thread * floats;
    const Scratch scratch = {x, x + x_floats};
    if (packed[thread] != &block) kernel.pack(p, block, scratch);
    packed[thread] = &block;
    kernel.multiply(p, block, {column, std::min(column + width, columns)}, scratch);
  });
  return true;
}

}  // namespace

const std::vector<const Path*>& supported_paths() {
  static const auto paths = [] {
    std::vector<const Path*> all = {
#if defined(__x86_64__)
        &kAvx512, &kAvx2,
#elif defined(__aarch64__)
        &kNeon,
#endif
        &kPortable};
    all.erase(std::remove_if(all.begin(), all.end(), [](auto path) { return !path->is_supported(); }),
              all.end());
    return all;
  }();
  return paths;
}

bool matmul(const MatmulProblem& p, const Path& path, const ThreadPool& pool) {
  return run(p, path.matmul, p.k, p.n, 12, pool);  // Whole tiles for both main loops.
}

bool transposed(const MatmulProblem& p, const Path& path, const ThreadPool& pool) {
  return run(p, path.transposed, p.n, p.k, 4 * kStepK, pool);  // Whole cache lines of codes.
}

}  // namespace nvfp4::cpu
