// Cuts a product into tasks, each a block of rows by a range of columns. A sum is never split, so the threads
// need no reduction.
#include <algorithm>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/elements.h"
#include "kernels/cpu/forms.h"

namespace nvfp4::cpu {
namespace {

// Work is counted in multiply-adds, and decoding a weight costs about as much as this many.
constexpr int kDecodeWork = 3;
// With several tasks each, threads that start late or run slowly still end together.
constexpr int kTasksPerThread = 8;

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

int64_t rows_in(const std::vector<RowBlock>& blocks) { return blocks.empty() ? 0 : blocks.back().rows.end; }

// x is [m, depth] and the results [m, columns]. A task's width is a multiple of `tile_width`.
bool run(const MatmulProblem& p, const Kernel& kernel, const std::vector<RowBlock>& blocks, int64_t depth,
         int64_t columns, int tile_width, const ThreadPool& pool) {
  const int64_t count = blocks.size();
  if (!count) return true;

  const double weights = double(columns) * depth * (p.fusion.forms & kGated ? 2 : 1);
  const int64_t wanted = threads_for(weights * (rows_in(blocks) + kDecodeWork * count), pool);
  const int64_t width =
      tile_width * ceil_div(columns, tile_width * ceil_div(wanted > 1 ? wanted * kTasksPerThread : 1, count));
  const int64_t ranges = ceil_div(columns, width), tasks = count * ranges, threads = std::min(wanted, tasks);

  // Each thread packs the rows that it needs itself, which leaves them in its own cache.
  int64_t height = 0;
  for (const RowBlock& block : blocks) height = std::max(height, block.rows.size());
  const int64_t x_floats = height * ceil_div(depth, kStepK) * kStepK,
                floats = x_floats + height * kPanelN * kMostLanes;
  const Floats memory = allocate_floats(threads * floats);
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

bool matmul(const MatmulProblem& p, const Path& path, const ThreadPool& pool) {
  const std::vector<RowBlock> blocks = row_blocks(p);
  int64_t columns = 0;
  for (int i = 0; i < p.fusion.results(); ++i) {
    const Weight& weight = p.fusion.weights[i];
    columns += weight.n;
    for (int64_t first = rows_in(blocks) * weight.n; first < p.m * weight.n; first += kPanelN) {
      float zeros[kPanelN] = {};  // For rows in no group.
      store_results(p.fusion, weight, first, std::min<int64_t>(kPanelN, p.m * weight.n - first), zeros);
    }
  }
  return run(p, path.matmul, blocks, p.k, columns, 12, pool);  // Whole tiles for both main loops.
}

bool transposed(const MatmulProblem& p, const Path& path, const ThreadPool& pool) {
  const std::vector<RowBlock> blocks = row_blocks(p);
  const int64_t row_bytes = p.k * size_of(p.epilogue.y_type), rows = rows_in(blocks);
  memset(static_cast<char*>(p.epilogue.y) + rows * row_bytes, 0, (p.m - rows) * row_bytes);
  return run(p, path.transposed, blocks, p.n, p.k, 4 * kStepK, pool);  // Whole cache lines of codes.
}

bool dense(const DenseProblem& p, const Path& path, const ThreadPool& pool) {
  const int64_t padded = ceil_div(p.k, kStepK) * kStepK;
  const Floats x = allocate_floats(padded);
  if (!x) return false;
  std::fill_n(x.get(), padded, 0.0f);
  load_floats(p.x, p.type, 0, p.k, x.get());

  const int64_t threads = threads_for(double(p.n) * p.k * (1 + kDecodeWork), pool);
  const int64_t width = kStepK * ceil_div(p.n, kStepK * threads * kTasksPerThread);
  parallel_for(pool, threads, ceil_div(p.n, width), [&](int, int64_t task) {
    path.dense(p, x.get(), {task * width, std::min((task + 1) * width, p.n)});
  });
  return true;
}

}  // namespace nvfp4::cpu
