// Shares tasks between the calling thread and a thread pool that others use too.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>

namespace nvfp4::cpu {

struct ThreadPool {
  int64_t size;
  std::function<void(std::function<void()>)> schedule;
};

// How many threads should share this many multiply-adds.
inline int64_t threads_for(double work, const ThreadPool& pool) {
  constexpr double kThreadWork = 750e3;  // About 15 microseconds: less is not worth waking a thread for.
  return std::clamp<double>(work / kThreadWork, 1, std::max<int64_t>(pool.size, 1));
}

// Calls run(thread, task) for each task, on up to `threads` threads, and returns when all are done.
//
// The caller is thread 0, and takes tasks until none is left. It then waits only for tasks that are running,
// never for the pool to start a job. So this cannot deadlock, even if the caller is one of the pool's threads
// and all the others are blocked, as they are in a collective. A job that starts late touches only `state`.
template <class Run>
void parallel_for(const ThreadPool& pool, int threads, int64_t tasks, const Run& run) {
  struct State {
    std::atomic<int64_t> next{0}, done{0};
    std::mutex mutex;
    std::condition_variable all_done;
  };
  const auto state = std::make_shared<State>();
  const auto work = [state, tasks, run = &run](int thread) {
    for (int64_t task; (task = state->next++) < tasks;) {
      (*run)(thread, task);
      if (++state->done < tasks) continue;
      const std::lock_guard lock(state->mutex);
      state->all_done.notify_one();
    }
  };
  for (int thread = 1; thread < threads; ++thread) pool.schedule([work, thread] { work(thread); });
  work(0);

  // The last tasks usually end sooner than a sleeping thread would wake.
  const auto is_done = [&] { return state->done == tasks; };
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (!is_done()) {
    if (std::chrono::steady_clock::now() < deadline) continue;
    std::unique_lock lock(state->mutex);
    state->all_done.wait(lock, is_done);
  }
}

}  // namespace nvfp4::cpu
