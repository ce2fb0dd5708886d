// Instructions for assertions and barriers, which cost next to nothing while all is well.
#include <cstring>

#include "executor/program.h"

namespace tapeflow {
namespace {

// ("check", places, input types, count, result slot, function): the first input has `count` bools.
// Only if it has a false element is the Python function called, with all inputs, to raise or warn.
struct Check : Instruction {
  std::vector<Place> places;
  std::vector<TensorType*> types;
  long long target, count;
  PyObject* function;
  Buffer passed = allocate(1);

  explicit Check(PyObject* args) {
    PyObject *place_list, *type_list;
    check(PyArg_ParseTuple(args, "OOLLO", &place_list, &type_list, &count, &target, &function));
    places = to_places(place_list);
    types = to_types(type_list);
    *passed.data() = 1;
  }

  void run(Buffer* slots) const override {
    if (count && std::memchr(places[0].in(slots), 0, count)) {
      HoldGil gil;
      Refs inputs;
      for (size_t i = 0; i < places.size(); ++i) {
        inputs.push_back(make_tensor(types[i], places[i].share(slots)));
      }
      call_with(function, inputs);
    }
    slots[target] = passed;
  }
};

// ("share", slot, source slot, offset): another name for a buffer.
struct Share : Instruction {
  long long target, source, offset;
  explicit Share(PyObject* args) {
    check(PyArg_ParseTuple(args, "LLL", &target, &source, &offset));
  }
  void run(Buffer* slots) const override { slots[target] = Place{source, offset}.share(slots); }
};

InstructionKind<Check> check_kind("check");
InstructionKind<Share> share_kind("share");

}  // namespace
}  // namespace tapeflow
