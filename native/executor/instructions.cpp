// The basic instructions: managing buffers, calling a loop kernel, and calling back into Python.
#include <algorithm>
#include <cstring>

#include "executor/pool.h"
#include "executor/program.h"

namespace tapeflow {
namespace {

// ("allocate", slot, bytes)
struct Allocate : SelfContained {
  long long target, bytes;
  explicit Allocate(PyObject* args) { check(PyArg_ParseTuple(args, "LL", &target, &bytes)); }
  void run(Buffer* slots) const override { slots[target] = allocate(bytes); }
};

// ("sized allocate", slot, the position of the bytes in the program's table)
struct SizedAllocate : SelfContained {
  long long target, position;
  explicit SizedAllocate(PyObject* args) {
    check(PyArg_ParseTuple(args, "LL", &target, &position));
  }
  void run(Buffer* slots) const override { slots[target] = allocate(size_table(slots)[position]); }
};

// ("free", slot)
struct Free : SelfContained {
  long long target;
  explicit Free(PyObject* args) { check(PyArg_ParseTuple(args, "L", &target)); }
  void run(Buffer* slots) const override { slots[target] = Buffer(); }
};

// ("take", slot, source slot, bytes, last use): gets a buffer that is about to be written in
// place, and copies it only if something else still needs it.
struct Take : SelfContained {
  long long target, source, bytes;
  int last_use;
  explicit Take(PyObject* args) {
    check(PyArg_ParseTuple(args, "LLLp", &target, &source, &bytes, &last_use));
  }
  void run(Buffer* slots) const override {
    if (last_use && slots[source].exclusive()) {
      slots[target] = std::move(slots[source]);
    } else {
      slots[target] = allocate(bytes);
      if (bytes) std::memcpy(slots[target].data(), slots[source].data(), bytes);
    }
  }
};

// Emitted code. A kernel that returns n > 0 has failed with messages[n - 1].
class KernelCode {
 public:
  KernelCode() = default;
  KernelCode(unsigned long long address, PyObject* owner, PyObject* messages)
      : code_(reinterpret_cast<Code>(address)),
        owner_(Ref::borrow(owner)),
        messages_(Ref::borrow(messages)) {
    for (PyObject* message : Items(messages)) {
      texts_.push_back(PyUnicode_AsUTF8(message));
      check(texts_.back() != nullptr);
    }
  }

  // Runs on each range of `grain` out of `extent`, which makes so many `tasks`.
  void run(char** pointers, const int64_t* parameters, int64_t extent, int64_t grain, int64_t tasks,
           bool parallel) const {
    parallel_for(tasks, parallel, [&](int64_t task) {
      int64_t begin = task * grain, end = task + 1 < tasks ? begin + grain : extent;
      if (int status = code_(pointers, parameters, begin, end)) {
        throw Failure{"InvalidArgumentError", texts_.at(status - 1)};
      }
    });
  }

 private:
  using Code = int (*)(char** pointers, const int64_t* parameters, int64_t begin, int64_t end);
  Code code_ = nullptr;
  Ref owner_, messages_;
  std::vector<const char*> texts_;
};

// ("kernel", address, owner, places, parameters, extent, grain, parallel, messages)
struct Kernel : SelfContained {
  KernelCode code;
  std::vector<Place> places;
  std::vector<int64_t> parameters;
  long long extent, grain, tasks;
  int parallel;

  explicit Kernel(PyObject* args) {
    unsigned long long address;
    PyObject *owner, *place_list, *parameter_list, *messages;
    check(PyArg_ParseTuple(args, "KOOOLLpO", &address, &owner, &place_list, &parameter_list,
                           &extent, &grain, &parallel, &messages));
    code = KernelCode(address, owner, messages);
    tasks = (extent + grain - 1) / grain;
    places = to_places(place_list);
    parameters = to_ints(parameter_list);
  }

  void run(Buffer* slots) const override {
    Scratch<char*, 64> pointers(places.size());
    for (size_t i = 0; i < places.size(); ++i) pointers[i] = places[i].in(slots);
    code.run(pointers.data(), parameters.data(), extent, grain, tasks, parallel);
  }
};

// ("sized kernel", address, owner, slots, start, messages): from `start` on, the program's table
// has the extent, the grain, whether it is parallel, an offset for each slot, and the parameters.
struct SizedKernel : SelfContained {
  KernelCode code;
  std::vector<int64_t> sources;
  long long start;

  explicit SizedKernel(PyObject* args) {
    unsigned long long address;
    PyObject *owner, *slot_list, *messages;
    check(PyArg_ParseTuple(args, "KOOLO", &address, &owner, &slot_list, &start, &messages));
    code = KernelCode(address, owner, messages);
    sources = to_ints(slot_list);
  }

  void run(Buffer* slots) const override {
    const int64_t *numbers = size_table(slots) + start, *offsets = numbers + 3;
    Scratch<char*, 64> pointers(sources.size());
    for (size_t i = 0; i < sources.size(); ++i) pointers[i] = slots[sources[i]].data() + offsets[i];
    int64_t extent = numbers[0], grain = numbers[1];
    int64_t tasks = extent <= grain ? 1 : (extent + grain - 1) / grain;
    code.run(pointers.data(), offsets + sources.size(), extent, grain, tasks, numbers[2]);
  }
};

// ("host", function, places, input types, result slots, result types): calls Python with tensors.
struct Host : Instruction {
  PyObject* function;
  std::vector<Place> places;
  std::vector<int64_t> targets;
  std::vector<TensorType*> input_types, result_types;

  explicit Host(PyObject* args) {
    PyObject *place_list, *inputs, *target_list, *results;
    check(PyArg_ParseTuple(args, "OOOOO", &function, &place_list, &inputs, &target_list, &results));
    places = to_places(place_list);
    targets = to_ints(target_list);
    input_types = to_types(inputs), result_types = to_types(results);
  }

  void run(Buffer* slots) const override {
    HoldGil gil;
    Refs inputs;
    for (size_t i = 0; i < places.size(); ++i) {
      inputs.push_back(make_tensor(input_types[i], places[i].share(slots)));
    }
    Refs results = to_refs(call_with(function, inputs).get());
    if (results.size() != targets.size())
      raise(PyExc_TypeError, "a host call gave the wrong number of results");
    for (size_t i = 0; i < targets.size(); ++i) {
      Tensor* result = as_eager(results[i].get());
      if (result->type != result_types[i]) {
        PyErr_Format(PyExc_TypeError, "%R gave %S instead of %S", function, result->type,
                     result_types[i]);
        throw PythonError{};
      }
      slots[targets[i]] = result->buffer;
    }
  }
};

InstructionKind<Allocate> allocate_kind("allocate");
InstructionKind<Free> free_kind("free");
InstructionKind<Take> take_kind("take");
InstructionKind<Kernel> kernel_kind("kernel");
InstructionKind<SizedAllocate> sized_allocate_kind("sized allocate");
InstructionKind<SizedKernel> sized_kernel_kind("sized kernel");
InstructionKind<Host> host_kind("host");

}  // namespace
}  // namespace tapeflow
