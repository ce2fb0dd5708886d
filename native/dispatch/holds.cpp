#include "dispatch/holds.h"

#include <pthread.h>

#include <algorithm>
#include <memory>

#include "dispatch/executable.h"

namespace tapeflow {
namespace {

constexpr PY_TIMEOUT_T kSignalInterval = 50000;  // Microseconds.

// Every hold that is not released, in the order of asking. Never freed: threads may outlive `exit`.
std::vector<Hold*>& holds = *new std::vector<Hold*>;

bool contains(const std::vector<uint64_t>& serials, uint64_t serial) {
  return std::find(serials.begin(), serials.end(), serial) != serials.end();
}

}  // namespace

// Both lists are sorted, except in a hold that has been alone so far.
bool Hold::overlaps(const Hold& other) const {
  return other.thread_ != thread_ && std::any_of(serials_.begin(), serials_.end(), [&](uint64_t s) {
           return std::binary_search(other.serials_.begin(), other.serials_.end(), s);
         });
}

bool Hold::is_nested() const {
  return std::any_of(holds.begin(), holds.end(), [&](const Hold* other) {
    return other != this && other->thread_ == thread_ && other->state_ != kSuspended;
  });
}

bool Hold::is_blocked() const {
  // A nested hold goes before those that wait, since they may be waiting for its thread.
  bool queues = !is_nested();
  for (const Hold* other : holds) {
    if (other == this) queues = false;
    if ((other->active() || (queues && other->state_ == kWaiting)) && overlaps(*other)) return true;
  }
  return false;
}

// Whether a chain of waiting threads leads from this hold to one that `thread` has.
bool Hold::waits_for(unsigned long thread, size_t depth) const {
  for (const Hold* holder : holds) {
    if (!holder->active() || !overlaps(*holder)) continue;
    if (holder->thread_ == thread) return true;
    for (const Hold* next : holds) {
      bool waiting = next->thread_ == holder->thread_ && next->state_ == kWaiting;
      if (waiting && depth && next->waits_for(thread, depth - 1)) return true;
    }
  }
  return false;
}

void Hold::grant() {
  state_ = kActive;
  for (Hold* other : holds) {
    if (other->active() || !overlaps(*other)) continue;
    // One that waits may be resuming. If it is not, it forgets these when it is first suspended.
    for (uint64_t serial : serials_) {
      if (contains(other->serials_, serial) && !contains(other->taken_, serial)) {
        other->taken_.push_back(serial);
      }
    }
  }
}

void Hold::wait() {
  if (is_nested() && waits_for(thread_, holds.size())) {
    throw Failure{"FailedPreconditionError",
                  "deadlock: while updating some variables, two threads each assign one that the "
                  "other is updating"};
  }
  std::unique_ptr<void, void (*)(void*)> wakeup(PyThread_allocate_lock(), PyThread_free_lock);
  if (!wakeup) throw std::bad_alloc();
  PyThread_acquire_lock(wakeup.get(), NOWAIT_LOCK);
  wakeup_ = wakeup.get();
  while (!active()) {
    {
      ReleaseGil released;
      PyThread_acquire_lock_timed(wakeup.get(), kSignalInterval, 1);
    }
    check(PyErr_CheckSignals() == 0);
    // A signal handler may have forked, which ends the other threads without a word.
    if (!active() && !is_blocked()) grant();
  }
}

void Hold::serve_waiters() {
  for (Hold* hold : holds) {
    if (hold->state_ != kWaiting || hold->is_blocked()) continue;
    hold->grant();
    PyThread_release_lock(hold->wakeup_);
  }
}

void Hold::acquire() {
  if (active()) return;
  bool resumes = state_ == kSuspended;
  if (resumes) holds.erase(std::remove(holds.begin(), holds.end(), this), holds.end());
  thread_ = PyThread_get_thread_ident();
  holds.push_back(this);
  state_ = kActive;
  // At shutdown, a daemon thread that holds a variable will never run again.
  if (holds.size() == 1 || !Py_IsInitialized()) return;
  for (Hold* hold : holds) {
    auto& serials = hold->serials_;
    if (!std::is_sorted(serials.begin(), serials.end())) std::sort(serials.begin(), serials.end());
  }
  state_ = kWaiting;
  try {
    is_blocked() ? wait() : grant();
  } catch (...) {
    resumes ? suspend() : release();
    throw;
  }
  if (!resumes) taken_.clear();
}

void Hold::release() {
  if (std::exchange(state_, kReleased) == kReleased) return;
  holds.erase(std::remove(holds.begin(), holds.end(), this), holds.end());
  serve_waiters();
}

void Hold::drop(PyObject* variable) {
  serials_.erase(std::remove(serials_.begin(), serials_.end(), serial_of(variable)),
                 serials_.end());
  serve_waiters();
}

void Hold::suspend() {
  if (state_ == kReleased) return;
  state_ = kSuspended;
  serve_waiters();
}

bool Hold::was_taken(PyObject* variable) const { return contains(taken_, serial_of(variable)); }

void Hold::forget_other_threads() {
  auto gone = [self = PyThread_get_thread_ident()](Hold* hold) { return hold->thread_ != self; };
  holds.erase(std::remove_if(holds.begin(), holds.end(), gone), holds.end());
}

namespace {

struct HoldObject {
  PyObject_HEAD Hold hold;
};

Hold& hold_in(PyObject* object) { return reinterpret_cast<HoldObject*>(object)->hold; }

// Hold(*variables): a context manager. In a trace it does nothing, since nothing is assigned yet.
PyObject* hold_new(PyTypeObject* cls, PyObject* variables, PyObject*) {
  return guarded([&] {
    Ref result = Ref::steal(cls->tp_alloc(cls, 0));
    Hold* hold = new (&hold_in(result.get())) Hold;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(variables); ++i) {
      hold->add(PyTuple_GET_ITEM(variables, i));
    }
    return result;
  });
}

void hold_dealloc(PyObject* self) {
  hold_in(self).~Hold();
  free_object(self);
}

PyObject* hold_enter(PyObject* self, PyObject*) {
  return guarded([&] {
    if (!context().trace) hold_in(self).acquire();
    return Ref::borrow(self);
  });
}

PyObject* hold_exit(PyObject* self, PyObject* const*, Py_ssize_t) {
  return guarded([&] {
    hold_in(self).release();
    return none();
  });
}

template <void (Hold::*action)()>
PyObject* hold_method(PyObject* self, PyObject*) {
  return guarded([&] {
    (hold_in(self).*action)();
    return none();
  });
}

PyObject* hold_was_taken(PyObject* self, PyObject* variable) {
  return guarded([&] { return Ref::steal(PyBool_FromLong(hold_in(self).was_taken(variable))); });
}

PyObject* hold_active(PyObject* self, void*) { return PyBool_FromLong(hold_in(self).active()); }

// store(variable, value): an assignment that waits for other threads' calls which write there.
PyObject* store(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return guarded([&] {
    if (count != 2 || !is_variable(args[0])) raise(PyExc_TypeError, "expected a variable to set");
    Hold hold;
    hold.add(args[0]);
    hold.acquire();
    assign(reinterpret_cast<Variable*>(args[0]), args[1]);
    return none();
  });
}

Extension extension([](PyObject* module) {
  static PyMethodDef methods[] = {
      {"__enter__", hold_enter, METH_NOARGS, nullptr},
      {"__exit__", reinterpret_cast<PyCFunction>(slot(hold_exit)), METH_FASTCALL, nullptr},
      {"suspend", hold_method<&Hold::suspend>, METH_NOARGS, nullptr},
      {"resume", hold_method<&Hold::acquire>, METH_NOARGS, nullptr},
      {"was_taken", hold_was_taken, METH_O, nullptr},
      {}};
  static PyGetSetDef properties[] = {{"active", hold_active, nullptr, nullptr, nullptr}, {}};
  PyType_Slot slots[] = {{Py_tp_new, slot(hold_new)},
                         {Py_tp_dealloc, slot(hold_dealloc)},
                         {Py_tp_methods, methods},
                         {Py_tp_getset, properties},
                         {}};
  add_type(module, "tapeflow._src._native.Hold", sizeof(HoldObject), 0, slots);
  static PyMethodDef functions[] = {
      {"store", reinterpret_cast<PyCFunction>(slot(store)), METH_FASTCALL, nullptr}, {}};
  check(PyModule_AddFunctions(module, functions) == 0);
  pthread_atfork(nullptr, nullptr, Hold::forget_other_threads);
});

}  // namespace
}  // namespace tapeflow
