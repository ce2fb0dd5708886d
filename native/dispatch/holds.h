// Exclusive use of some variables by one thread, which makes a call that writes them atomic.
#pragma once

#include "tensor/tensor.h"

namespace tapeflow {

// A hold takes all its variables at once, so holds that do not nest cannot deadlock, and those that
// wait are served in order. A thread never waits for its own holds. The GIL guards all of this, and
// a variable carries no lock, so a hold that meets no other costs one entry in a list.
class Hold {
 public:
  Hold() = default;
  Hold(const Hold&) = delete;
  ~Hold() { release(); }

  // Names a variable. Call it before `acquire`.
  void add(PyObject* variable) { serials_.push_back(serial_of(variable)); }
  // Waits without the GIL for other threads. Throws on a signal, or if the wait could never end.
  void acquire();
  void release();
  // Lets go of one variable early.
  void drop(PyObject* variable);
  // Lets other threads in until the next `acquire`, and notes what they take.
  void suspend();

  bool active() const { return state_ == kActive; }
  // Whether another thread has held the variable while this hold was suspended.
  bool was_taken(PyObject* variable) const;

  // For a forked child, in which the other threads are gone.
  static void forget_other_threads();

 private:
  enum State { kReleased, kWaiting, kActive, kSuspended };

  bool overlaps(const Hold& other) const;
  bool is_nested() const;
  bool is_blocked() const;
  bool waits_for(unsigned long thread, size_t depth) const;
  void grant();
  void wait();
  static void serve_waiters();

  std::vector<uint64_t> serials_, taken_;
  State state_ = kReleased;
  unsigned long thread_ = 0;
  PyThread_type_lock wakeup_ = nullptr;  // Only while waiting.
};

}  // namespace tapeflow
