// The thread pool that kernels share.
#pragma once

#include <cstdint>

namespace tapeflow {

int thread_count();

// Calls run(context, task) for each task below `tasks`, which must not throw. A call made while
// the pool is busy, from a task or from another thread, runs on the calling thread alone.
void run_tasks(int64_t tasks, void (*run)(const void*, int64_t), const void* context);

template <class Task>
void parallel_for(int64_t tasks, const Task& task) {
  auto run = [](const void* context, int64_t i) { (*static_cast<const Task*>(context))(i); };
  run_tasks(tasks, run, &task);
}

}  // namespace tapeflow
