// Small helpers over the CPython API: owned references, and exceptions in both directions.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>
#include <unistd.h>

#include <cstdint>
#include <new>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace tapeflow {

// Thrown when a Python exception is already set.
struct PythonError {};

// Thrown by code that may not hold the GIL. `kind` names a class in tapeflow._src.util.errors.
struct Failure {
  const char* kind;
  std::string message;
};

[[noreturn]] inline void raise(PyObject* type, const char* message) {
  PyErr_SetString(type, message);
  throw PythonError{};
}

inline void check(bool succeeded) {
  if (!succeeded) throw PythonError{};
}

// Python ends a daemon thread that wakes during shutdown by unwinding it. That would run our
// destructors without the GIL, and abort the process at the first noexcept frame. Such a thread has
// nothing left to do, so it waits here for the exit.
[[noreturn]] inline void park() {
  for (;;) pause();
}

// Wraps a call of the C API that may take the GIL. Nothing else makes that API throw.
template <class Call>
auto or_park(Call&& call) {
  try {
    return call();
  } catch (...) {
    park();
  }
}

// An owned reference, which may be empty.
class Ref {
 public:
  Ref() = default;
  Ref(const Ref& other) : object_(other.object_) { Py_XINCREF(object_); }
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() { Py_XDECREF(object_); }

  // Takes the result of an API call, where null means that it raised.
  static Ref steal(PyObject* object) {
    check(object != nullptr);
    return Ref(object);
  }
  static Ref borrow(void* object) { return Ref(Py_XNewRef(static_cast<PyObject*>(object))); }

  PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(object_);
  }
  explicit operator bool() const { return object_ != nullptr; }

 private:
  explicit Ref(PyObject* object) : object_(object) {}
  PyObject* object_ = nullptr;
};

// Python's allocator of small blocks, which is quicker than malloc. It needs the GIL, as Ref does.
template <class T>
struct PythonAllocator {
  using value_type = T;
  PythonAllocator() = default;
  template <class Other>
  PythonAllocator(const PythonAllocator<Other>&) {}

  T* allocate(size_t count) {
    if (void* block = PyMem_Malloc(count * sizeof(T))) return static_cast<T*>(block);
    throw std::bad_alloc();
  }
  void deallocate(T* block, size_t) { PyMem_Free(block); }
  bool operator==(const PythonAllocator&) const { return true; }
  bool operator!=(const PythonAllocator&) const { return false; }
};

template <class T>
using SmallVector = std::vector<T, PythonAllocator<T>>;
using Refs = SmallVector<Ref>;

// The items of a list or tuple, borrowed, for a reader that runs no Python code meanwhile.
class Items {
 public:
  explicit Items(PyObject* sequence)
      : fast_(Ref::steal(PySequence_Fast(sequence, "expected a sequence"))) {}
  size_t size() const { return PySequence_Fast_GET_SIZE(fast_.get()); }
  PyObject* const* begin() const { return PySequence_Fast_ITEMS(fast_.get()); }
  PyObject* const* end() const { return begin() + size(); }
  PyObject* operator[](size_t i) const { return begin()[i]; }

 private:
  Ref fast_;
};

inline Ref none() { return Ref::borrow(Py_None); }

template <class... Args>
Ref call_python(PyObject* callable, Args*... args) {
  PyObject* stack[] = {nullptr, reinterpret_cast<PyObject*>(args)...};
  return Ref::steal(
      or_park([&] { return PyObject_Vectorcall(callable, stack + 1, sizeof...(args), nullptr); }));
}

Ref call_with(PyObject* callable, const Refs& arguments);

// Empty references become None.
Ref to_tuple(const Refs& items);
Refs to_refs(PyObject* sequence);
int64_t to_int(PyObject* number);
// Reads a sequence of ints, or the bytes that `packed` in templates/patterns.py makes of them.
template <class Vector = std::vector<int64_t>>
Vector to_ints(PyObject* sequence);

// Sets the Python exception that stands for the C++ exception in flight.
void translate_exception();

// Runs `body` at the boundary with Python, where no C++ exception may pass.
template <class Body>
auto guarded(Body&& body) noexcept {
  constexpr bool returns_object = std::is_same_v<decltype(body()), Ref>;
  try {
    if constexpr (returns_object) {
      return body().release();
    } else {
      body();
      return 0;
    }
  } catch (...) {
    translate_exception();
    if constexpr (returns_object) {
      return static_cast<PyObject*>(nullptr);
    } else {
      return -1;
    }
  }
}

class HoldGil {
 public:
  HoldGil() : state_(or_park(PyGILState_Ensure)) {}
  HoldGil(const HoldGil&) = delete;
  ~HoldGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

class ReleaseGil {
 public:
  explicit ReleaseGil(bool release = true) : state_(release ? PyEval_SaveThread() : nullptr) {}
  ReleaseGil(const ReleaseGil&) = delete;
  ~ReleaseGil() {
    if (state_) or_park([&] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
};

template <class Function>
void* slot(Function* function) {
  return reinterpret_cast<void*>(function);
}

// Creates a heap type, which Python code may give more methods, and adds it to the module.
PyTypeObject* add_type(PyObject* module, const char* name, size_t size, unsigned long flags,
                       PyType_Slot* slots);

// The last step of a heap type's tp_dealloc.
inline void free_object(PyObject* object) {
  PyTypeObject* type = Py_TYPE(object);
  type->tp_free(object);
  Py_DECREF(type);
}

// Each source file adds its own types and functions to the module through a static Extension.
struct Extension {
  using Install = void (*)(PyObject* module);
  explicit Extension(Install install) { all().push_back(install); }
  static std::vector<Install>& all();
};

}  // namespace tapeflow
