// Prepares a token's heads, shares the splits of the cache between threads, and merges their results.
#include <algorithm>
#include <cmath>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/elements.h"

namespace nvfp4::cpu {
namespace {

// An element of the cache costs about as many of a product's multiply-adds, for each query and beside them.
constexpr int kElementWork = 3;

// Reads the head at element `first` of a sequence's row, and normalizes it. `spare` has room for another.
void read_head(const AttentionProblem& p, const Heads& heads, int64_t sequence, int64_t first, float* head,
               float* spare) {
  load_floats(heads.data, p.type, heads.offset + sequence * heads.stride + first, p.head_dim, head);
  if (!heads.normalized) return;
  float squares = 0;
  for (int i = 0; i < p.head_dim; ++i) squares += head[i] * head[i];
  const float inverse_rms = 1 / std::sqrt(squares / p.head_dim + p.norm_epsilon);
  if (heads.gain) load_floats(heads.gain, p.type, 0, p.head_dim, spare);
  for (int i = 0; i < p.head_dim; ++i) head[i] *= inverse_rms * (heads.gain ? spare[i] + p.gain_offset : 1);
  round_floats(p.type, p.head_dim, head);
}

void rotate(const AttentionProblem& p, int64_t sequence, float* head) {
  const int64_t half = p.rotary_dim / 2, first = sequence * p.rotary_dim;
  const auto turned = [&](int64_t i, float own, float partner) {
    return own * load<float>(p.cos, first + i) + partner * load<float>(p.sin, first + i);
  };
  for (int64_t i = 0; i < half; ++i) {
    const float low = head[i], high = head[half + i];
    head[i] = turned(i, low, high), head[half + i] = turned(half + i, high, low);
  }
  round_floats(p.type, p.rotary_dim, head);
}

// The cache's element that starts an entry of this KV head.
int64_t element_of(const AttentionProblem& p, int64_t sequence, int64_t entry, int64_t kv_head) {
  return ((sequence * p.capacity + entry) * p.kv_heads + kv_head) * p.head_dim;
}

// Writes the token's key and value to an entry of the cache.
void append(const AttentionProblem& p, int64_t sequence, int64_t entry, int64_t kv_head, float* head,
            float* spare) {
  const int64_t element = element_of(p, sequence, entry, kv_head);
  read_head(p, p.k, sequence, kv_head * p.head_dim, head, spare);
  rotate(p, sequence, head);
  store_floats(p.keys, p.type, element, p.head_dim, head);
  read_head(p, p.v, sequence, kv_head * p.head_dim, head, spare);
  store_floats(p.values, p.type, element, p.head_dim, head);
}

// Writes the output of query `g` from its KV head's splits.
void merge(const AttentionProblem& p, int64_t sequence, int64_t kv_head, int64_t g, const Split* begin,
           const Split* end, float* head, float* spare) {
  float largest = begin->largest[g], sum = 0;
  for (const Split* split = begin; split < end; ++split) largest = std::max(largest, split->largest[g]);
  std::fill_n(head, p.head_dim, 0.0f);
  for (const Split* split = begin; split < end; ++split) {
    const float factor = std::exp(split->largest[g] - largest), *mixed = split->mixed + g * split->width;
    sum += factor * split->sum[g];
    for (int i = 0; i < p.head_dim; ++i) head[i] += factor * mixed[i];
  }
  for (int i = 0; i < p.head_dim; ++i) head[i] /= sum;

  const int64_t query = kv_head * p.group + g;
  if (p.gated) {
    const int64_t gate = p.q.offset + sequence * p.q.stride + (2 * query + 1) * p.head_dim;
    load_floats(p.q.data, p.type, gate, p.head_dim, spare);
    for (int i = 0; i < p.head_dim; ++i) head[i] /= 1 + std::exp(-spare[i]);
  }
  store_floats(p.out, p.type, (sequence * p.kv_heads * p.group + query) * p.head_dim, p.head_dim, head);
}

}  // namespace

bool attention(const AttentionProblem& p, const Path& path, const ThreadPool& pool) {
  const auto position = [&](int64_t sequence) { return std::max(load<int32_t>(p.positions, sequence), 0); };
  // A ring that has wrapped holds just the window, and the order of keys does not matter.
  const auto filled = [&](int64_t sequence) { return std::min(position(sequence) + int64_t{1}, p.capacity); };
  int64_t entries = 0, count = 0;
  for (int64_t sequence = 0; sequence < p.batch; ++sequence) {
    entries += p.kv_heads * filled(sequence);
    count += p.kv_heads * ceil_div(filled(sequence), kSplitEntries);
  }
  const double work = 2.0 * entries * p.head_dim * (p.group + 1) * kElementWork;
  const int64_t threads = std::min(threads_for(work, pool), count);

  const int64_t width = ceil_div(p.head_dim, kMostLanes) * kMostLanes, group_floats = p.group * width,
                thread_floats = width + p.group * kSplitEntries;
  const Floats queries = allocate_floats(p.batch * p.kv_heads * group_floats),
               mixed = allocate_floats(count * group_floats), softmax = allocate_floats(2 * count * p.group),
               scratch = allocate_floats(threads * thread_floats), heads = allocate_floats(2 * width);
  if (!queries || !mixed || !softmax || !scratch || !heads) return false;
  float *const head = heads.get(), *const spare = head + width;
  std::fill_n(queries.get(), p.batch * p.kv_heads * group_floats, 0.0f);
  for (int64_t thread = 0; thread < threads; ++thread)
    std::fill_n(scratch.get() + thread * thread_floats, width, 0.0f);

  std::vector<Split> splits;
  for (int64_t sequence = 0; sequence < p.batch; ++sequence) {
    for (int64_t kv_head = 0; kv_head < p.kv_heads; ++kv_head) {
      if (p.k.data) append(p, sequence, position(sequence) % p.capacity, kv_head, head, spare);
      float* const group = queries.get() + (sequence * p.kv_heads + kv_head) * group_floats;
      for (int64_t g = 0; g < p.group; ++g) {
        read_head(p, p.q, sequence, (kv_head * p.group + g) * p.head_dim << p.gated, group + g * width,
                  spare);
        rotate(p, sequence, group + g * width);
      }
      for (int64_t entry = 0; entry < filled(sequence); entry += kSplitEntries) {
        const int size = std::min<int64_t>(kSplitEntries, filled(sequence) - entry);
        float* const largest = softmax.get() + 2 * splits.size() * p.group;
        splits.push_back({element_of(p, sequence, entry, kv_head), size, width, group,
                          mixed.get() + splits.size() * group_floats, largest, largest + p.group});
      }
    }
  }

  parallel_for(pool, threads, count, [&](int thread, int64_t task) {
    path.attend(p, splits[task], scratch.get() + thread * thread_floats);
  });

  const Split* begin = splits.data();
  for (int64_t sequence = 0; sequence < p.batch; ++sequence) {
    for (int64_t kv_head = 0; kv_head < p.kv_heads; ++kv_head) {
      const Split* const end = begin + ceil_div(filled(sequence), kSplitEntries);
      for (int64_t g = 0; g < p.group; ++g) merge(p, sequence, kv_head, g, begin, end, head, spare);
      begin = end;
    }
  }
  return true;
}

}  // namespace nvfp4::cpu
