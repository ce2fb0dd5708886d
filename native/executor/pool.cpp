#include "executor/pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#include "processor.h"
#include "python.h"

namespace tapeflow {
namespace {

constexpr int kMaxThreads = 256;
// Long enough to bridge the gap between two kernels, or two calls from Python.
constexpr auto kSpinTime = std::chrono::microseconds(200);

std::atomic<int> wanted_threads{1};
thread_local bool serving = false;

// `open_` publishes a job, and `inside_` its results. Twice here, each of two threads writes one
// atomic and then reads the other's: `open_` with `inside_`, and `epoch_` with `sleepers_`. One of
// them must see the other's write, so these four need sequential consistency.
class Pool {
 public:
  bool try_run(int threads, int64_t tasks, void (*run)(const void*, int64_t), const void* context) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    start_workers(threads);
    run_ = run, context_ = context, threads_ = threads;
    for (int i = 0; i < threads; ++i) {
      shares_[i].next.store(tasks * i / threads, std::memory_order_relaxed);
      shares_[i].end = tasks * (i + 1) / threads;
    }
    open_ = true;
    ++epoch_;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(mutex_);
      wake_.notify_all();
    }
    work(0);
    // Every task is taken. Wait for the workers that came, not for those that are still waking.
    open_ = false;
    for (int spins = 0; inside_ > 0; ++spins) spins < 4096 ? relax() : std::this_thread::yield();
    busy_.store(false, std::memory_order_release);
    return true;
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> next{0};
    int64_t end = 0;
  };

  void start_workers(int threads) {
    try {
      for (; started_ < threads; ++started_) std::thread(&Pool::serve, this, started_).detach();
    } catch (const std::system_error&) {
      // The threads that did start take over the shares of the others.
    }
  }

  // A thread starts on the same share of every job, so that its data stays in its own cache.
  void work(int self) {
    for (int i = 0; i < threads_; ++i) {
      Share& share = shares_[(self + i) % threads_];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        int64_t task = share.next.fetch_add(1, std::memory_order_relaxed);
        if (task < share.end) run_(context_, task);
      }
    }
  }

  void wait_for_job(uint64_t seen) {
    auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (int spins = 1; epoch_ == seen; ++spins) {
      relax();
      if (spins % 64 == 0 && std::chrono::steady_clock::now() > deadline) {
        std::unique_lock<std::mutex> lock(mutex_);
        ++sleepers_;
        wake_.wait(lock, [&] { return epoch_ != seen; });
        --sleepers_;
      }
    }
  }

  void serve(int self) {
    serving = true;
    for (uint64_t seen = 0;;) {
      wait_for_job(seen);
      seen = epoch_;
      ++inside_;
      if (open_ && self < threads_) {
        see_new_code();
        work(self);
      }
      --inside_;
    }
  }

  void (*run_)(const void*, int64_t) = nullptr;
  const void* context_ = nullptr;
  int threads_ = 1, started_ = 1;
  std::atomic<bool> open_{false};
  std::atomic<uint64_t> epoch_{0};
  alignas(64) std::atomic<int> inside_{0};
  alignas(64) std::atomic<bool> busy_{false};
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
  Share shares_[kMaxThreads];
};

Pool* pool = new Pool;  // Never destroyed: its threads are detached.

PyObject* set_thread_count(PyObject*, PyObject* count) {
  return guarded([&] {
    wanted_threads = std::clamp<int64_t>(to_int(count), 1, kMaxThreads);
    return none();
  });
}

PyObject* get_thread_count(PyObject*, PyObject*) { return PyLong_FromLong(thread_count()); }

Extension extension([](PyObject* module) {
  static PyMethodDef functions[] = {{"set_thread_count", set_thread_count, METH_O, nullptr},
                                    {"thread_count", get_thread_count, METH_NOARGS, nullptr},
                                    {}};
  check(PyModule_AddFunctions(module, functions) == 0);
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });  // A child has none of the threads.
});

}  // namespace

int thread_count() { return wanted_threads.load(std::memory_order_relaxed); }

bool is_worker() { return serving; }

void run_tasks(int64_t tasks, void (*run)(const void*, int64_t), const void* context) {
  int threads = std::min<int64_t>(thread_count(), tasks);
  if (threads > 1 && pool->try_run(threads, tasks, run, context)) return;
  for (int64_t task = 0; task < tasks; ++task) run(context, task);
}

}  // namespace tapeflow
