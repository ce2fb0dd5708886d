#include "dispatch/templates.h"

#include <algorithm>
#include <cstring>
#include <memory>

#include "tensor/types.h"

namespace tapeflow {
namespace {

// These mirror the enums in templates/patterns.py.
enum Opcode { kConstant, kMultiplyAdd, kFloorDiv, kMod, kMin, kMax, kWithin, kNonzero };
enum Step { kNumber, kTuple, kCall, kPacked, kType };

struct Instruction {
  int64_t opcode, a, b, c;
};

using Registers = SmallVector<int64_t>;

struct Programs {
  std::vector<Instruction> arithmetic;
  std::vector<int32_t> steps;  // For each: a Step, the number of its operands, and those.
  size_t step_count = 0;
  int64_t result;
};

struct Template {
  PyObject_HEAD Programs* programs;
  PyObject* constants;  // A tuple.
  PyObject* notes;
};

PyTypeObject* template_class;

// Appends a register for each instruction. False if a guard fails, or if a value does not fit in 64
// bits: the slow path then says what is wrong with these sizes.
bool compute(const std::vector<Instruction>& code, Registers& r) {
  for (auto [opcode, a, b, c] : code) {
    int64_t value = a;
    switch (opcode) {
      case kMultiplyAdd:
        if (__builtin_mul_overflow(r.at(a), r.at(b), &value)) return false;
        if (__builtin_add_overflow(value, r.at(c), &value)) return false;
        break;
      case kFloorDiv:
      case kMod: {
        if (r.at(b) <= 0) return false;
        int64_t rest = r.at(a) % r[b];
        value = opcode == kMod ? rest + (rest < 0 ? r[b] : 0) : r[a] / r[b] - (rest < 0);
        break;
      }
      case kMin:
        value = std::min(r.at(a), r.at(b));
        break;
      case kMax:
        value = std::max(r.at(a), r.at(b));
        break;
      case kWithin:
        if (r.at(a) < b || r[a] > c) return false;
        break;
      case kNonzero:
        if (r.at(a) == 0) return false;
        break;
    }
    r.push_back(value);
  }
  return true;
}

Ref packed(const int32_t* sources, size_t count, const Registers& registers) {
  Ref bytes = Ref::steal(PyBytes_FromStringAndSize(nullptr, count * sizeof(int64_t)));
  for (size_t i = 0; i < count; ++i) {
    std::memcpy(PyBytes_AS_STRING(bytes.get()) + i * sizeof(int64_t), &registers.at(sources[i]),
                sizeof(int64_t));
  }
  return bytes;
}

Ref tensor_type(PyObject* dtype, const int32_t* sources, Py_ssize_t rank,
                const Registers& registers) {
  if (!PyObject_TypeCheck(dtype, dtype_class) || rank > kMaxRank)
    raise(PyExc_TypeError, "not a type");
  Py_ssize_t extents[2 * kMaxRank];
  for (Py_ssize_t i = 0; i < rank; ++i) {
    extents[i] = registers.at(sources[i]);
    if (extents[i] < 0) throw Failure{"ShapeError", "a size must not be negative"};
  }
  return interned_type(reinterpret_cast<DType*>(dtype), rank, extents);
}

Ref construct(const Template& source, const Registers& registers) {
  const Programs& programs = *source.programs;
  Refs made;
  made.reserve(programs.step_count);
  auto operand = [&](int64_t index) {
    return index < 0 ? PyTuple_GET_ITEM(source.constants, ~index) : made[index].get();
  };
  auto tuple = [&](const int32_t* operands, size_t count) {
    Ref items = Ref::steal(PyTuple_New(count));
    for (size_t i = 0; i < count; ++i)
      PyTuple_SET_ITEM(items.get(), i, Py_NewRef(operand(operands[i])));
    return items;
  };
  for (const int32_t* step = programs.steps.data(); made.size() < programs.step_count;
       step += 2 + step[1]) {
    const int32_t* operands = step + 2;
    if (step[0] == kNumber) {
      made.push_back(Ref::steal(PyLong_FromLongLong(registers.at(*operands))));
    } else if (step[0] == kPacked) {
      made.push_back(packed(operands, step[1], registers));
    } else if (step[0] == kType) {
      made.push_back(tensor_type(operand(*operands), operands + 1, step[1] - 1, registers));
    } else if (step[0] == kTuple) {
      made.push_back(tuple(operands, step[1]));
    } else {
      Ref arguments = tuple(operands + 1, step[1] - 1);
      auto call = [&] { return PyObject_Call(operand(*operands), arguments.get(), nullptr); };
      made.push_back(Ref::steal(or_park(call)));
    }
  }
  return Ref::borrow(operand(programs.result));
}

// Template(arithmetic, steps, constants, result, notes)
PyObject* template_new(PyTypeObject* cls, PyObject* args, PyObject*) {
  return guarded([&] {
    PyObject *arithmetic, *steps, *constants, *notes;
    long long last;
    check(PyArg_ParseTuple(args, "OOO!LO", &arithmetic, &steps, &PyTuple_Type, &constants, &last,
                           &notes));
    auto programs = std::make_unique<Programs>();
    programs->result = last;
    std::vector<int64_t> code = to_ints(arithmetic);
    for (size_t i = 0; i + 3 < code.size(); i += 4) {
      programs->arithmetic.push_back({code[i], code[i + 1], code[i + 2], code[i + 3]});
    }
    for (const Ref& step : to_refs(steps)) {
      std::vector<int64_t> numbers = to_ints(step.get());
      numbers.insert(numbers.begin() + 1, numbers.size() - 1);
      programs->steps.insert(programs->steps.end(), numbers.begin(), numbers.end());
      ++programs->step_count;
    }
    Ref result = Ref::steal(cls->tp_alloc(cls, 0));
    result.as<Template>()->programs = programs.release();
    result.as<Template>()->constants = Py_NewRef(constants);
    result.as<Template>()->notes = Py_NewRef(notes);
    return result;
  });
}

int template_traverse(Template* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  for (PyObject* field : {self->constants, self->notes}) Py_VISIT(field);
  return 0;
}

void template_dealloc(Template* self) {
  PyObject_GC_UnTrack(self);
  delete self->programs;
  for (PyObject* field : {self->constants, self->notes}) Py_XDECREF(field);
  free_object(reinterpret_cast<PyObject*>(self));
}

// first_fit(templates, sizes), which gives NotImplemented if none fits.
PyObject* first_fit_function(PyObject*, PyObject* args) {
  return guarded([&] {
    PyObject *templates, *sizes;
    check(PyArg_ParseTuple(args, "O!O!", &PyList_Type, &templates, &PyTuple_Type, &sizes));
    Ref found = first_fit(templates, sizes);
    return found ? found : Ref::borrow(Py_NotImplemented);
  });
}

Extension extension([](PyObject* module) {
  static PyMemberDef members[] = {{"notes", T_OBJECT, offsetof(Template, notes), READONLY, nullptr},
                                  {}};
  PyType_Slot slots[] = {{Py_tp_new, slot(template_new)},
                         {Py_tp_traverse, slot(template_traverse)},
                         {Py_tp_dealloc, slot(template_dealloc)},
                         {Py_tp_members, members},
                         {}};
  template_class = add_type(module, "tapeflow._src._native.Template", sizeof(Template),
                            Py_TPFLAGS_HAVE_GC, slots);
  static PyMethodDef functions[] = {{"first_fit", first_fit_function, METH_VARARGS, nullptr}, {}};
  check(PyModule_AddFunctions(module, functions) == 0);
});

}  // namespace

Ref first_fit(PyObject* templates, PyObject* sizes) {
  if (!templates || !PyList_CheckExact(templates)) return Ref();
  size_t count = PyTuple_GET_SIZE(sizes);
  Registers registers;
  registers.reserve(56);  // As many as Python's allocator of small blocks takes.
  for (size_t i = 0; i < count; ++i) registers.push_back(to_int(PyTuple_GET_ITEM(sizes, i)));
  // No two templates share any sizes, and the one that last fitted is the likeliest.
  for (Py_ssize_t i = PyList_GET_SIZE(templates); i-- > 0; registers.resize(count)) {
    Ref candidate = Ref::borrow(PyList_GET_ITEM(templates, i));
    if (!Py_IS_TYPE(candidate.get(), template_class)) raise(PyExc_TypeError, "expected a Template");
    if (!compute(candidate.as<Template>()->programs->arithmetic, registers)) continue;
    PyObject** all = PySequence_Fast_ITEMS(templates);
    std::rotate(all + i, all + i + 1, all + PyList_GET_SIZE(templates));
    return construct(*candidate.as<Template>(), registers);
  }
  return Ref();
}

}  // namespace tapeflow
