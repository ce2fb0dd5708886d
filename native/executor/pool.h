// The thread pool that kernels share.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>

namespace tapeflow {

int thread_count();
// Whether this is one of the pool's own threads, which never run Python.
bool is_worker();

// Calls run(context, task) for each task below `tasks`, which must not throw. A call made while
// the pool is busy, from a task or from another thread, runs on the calling thread alone.
void run_tasks(int64_t tasks, void (*run)(const void*, int64_t), const void* context);

// Runs every task, on all threads if `parallel`, and rethrows the first exception.
template <class Task>
void parallel_for(int64_t tasks, bool parallel, const Task& task) {
  if (!parallel || tasks == 1) {
    for (int64_t i = 0; i < tasks; ++i) task(i);
    return;
  }
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  auto attempt = [&](int64_t i) {
    try {
      task(i);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  using Attempt = decltype(attempt);
  auto run = [](const void* context, int64_t i) { (*static_cast<const Attempt*>(context))(i); };
  run_tasks(tasks, run, &attempt);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace tapeflow
