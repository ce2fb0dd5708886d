// Timestamps between the instructions of a program that was compiled for profiling.
#include <chrono>
#include <mutex>

#include "executor/program.h"

namespace tapeflow {
namespace {

constexpr size_t kMaxMarks = 1 << 22;

struct Mark {
  int64_t label, thread, nanoseconds;
};

std::mutex mutex;
auto& marks = *new std::vector<Mark>;

// ("mark", label)
struct MarkTime : Instruction {
  long long label;
  explicit MarkTime(PyObject* args) { check(PyArg_ParseTuple(args, "L", &label)); }
  void run(Buffer*) const override {
    std::chrono::nanoseconds now = std::chrono::steady_clock::now().time_since_epoch();
    std::lock_guard<std::mutex> lock(mutex);
    if (marks.size() < kMaxMarks) {
      marks.push_back({label, static_cast<int64_t>(PyThread_get_thread_ident()), now.count()});
    }
  }
};

// take_marks(): the marks so far, as the bytes of three int64 each, which are then forgotten.
PyObject* take_marks(PyObject*, PyObject*) {
  std::vector<Mark> taken;
  {
    std::lock_guard<std::mutex> lock(mutex);
    taken.swap(marks);
  }
  return PyBytes_FromStringAndSize(reinterpret_cast<char*>(taken.data()),
                                   taken.size() * sizeof(Mark));
}

InstructionKind<MarkTime> mark_kind("mark");

Extension extension([](PyObject* module) {
  static PyMethodDef functions[] = {{"take_marks", take_marks, METH_NOARGS, nullptr}, {}};
  check(PyModule_AddFunctions(module, functions) == 0);
});

}  // namespace
}  // namespace tapeflow
