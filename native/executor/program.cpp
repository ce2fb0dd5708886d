#include "executor/program.h"

#include <algorithm>
#include <map>
#include <string_view>

namespace tapeflow {
namespace {

struct ProgramObject {
  PyObject_HEAD Program program;
  Refs kept;  // Every Python object that the program borrows.
};

PyTypeObject* program_class;

using Factories = std::map<std::string, InstructionFactory, std::less<>>;
using SharedInstruction = std::shared_ptr<const Instruction>;

Factories& factories() {
  static Factories table;
  return table;
}

SharedInstruction parse_instruction(PyObject* description) {
  Ref arguments = Ref::steal(PyTuple_GetSlice(description, 1, PY_SSIZE_T_MAX));
  PyObject* name = PyTuple_GetItem(description, 0);
  const char* text = name ? PyUnicode_AsUTF8(name) : nullptr;
  check(text != nullptr);
  auto factory = factories().find(std::string_view(text));
  if (factory == factories().end()) raise(PyExc_ValueError, "unknown instruction");
  return factory->second(arguments.get());
}

SharedInstruction* in_capsule(PyObject* capsule) {
  return static_cast<SharedInstruction*>(PyCapsule_GetPointer(capsule, nullptr));
}

// prepare_instruction(name, *arguments) parses an instruction, so that many programs can share it.
// It gives a capsule, in a pair with the description if the instruction borrows from that.
PyObject* prepare_instruction(PyObject*, PyObject* description) {
  return guarded([&] {
    auto parsed = std::make_unique<SharedInstruction>(parse_instruction(description));
    Ref capsule =
        Ref::steal(PyCapsule_New(parsed.get(), nullptr, [](PyObject* c) { delete in_capsule(c); }));
    if (!(*parsed.release())->borrows()) return capsule;
    return Ref::steal(PyTuple_Pack(2, capsule.get(), description));
  });
}

Place to_place(PyObject* sequence) {
  Items pair(sequence);
  if (pair.size() != 2) raise(PyExc_ValueError, "a place is a slot and an offset");
  return {to_int(pair[0]), to_int(pair[1])};
}

template <class Read, class Item = std::invoke_result_t<Read, PyObject*>>
SmallVector<Item> each(PyObject* sequence, Read read) {
  Items items(sequence);
  SmallVector<Item> results;
  results.reserve(items.size());
  for (PyObject* item : items) results.push_back(read(item));
  return results;
}

// Program(slot_count, input_types, constants, instructions, outputs, output_types, releases_gil[,
// sizes])
PyObject* program_new(PyTypeObject* cls, PyObject* args, PyObject*) {
  return guarded([&] {
    // Every new shape comes through here, so this is quicker than PyArg_ParseTuple.
    Items given(args);
    if (given.size() != 7 && given.size() != 8) raise(PyExc_TypeError, "expected 7 or 8 arguments");
    Ref result = Ref::steal(cls->tp_alloc(cls, 0));
    Program& program = *new (&result.as<ProgramObject>()->program) Program;
    Refs& kept = *new (&result.as<ProgramObject>()->kept) Refs;
    program.slot_count = to_int(given[0]);
    program.input_types = each(given[1], as_type);
    program.constants = each(given[2], [](PyObject* x) { return as_eager(x)->buffer; });
    program.outputs = each(given[4], to_place);
    program.output_types = each(given[5], as_type);
    int releases_gil = PyObject_IsTrue(given[6]);
    check(releases_gil >= 0);
    program.releases_gil = releases_gil;
    if (given.size() == 8) program.sizes = to_ints<SmallVector<int64_t>>(given[7]);
    kept.reserve(program.input_types.size() + program.output_types.size());
    for (auto* types : {&program.input_types, &program.output_types}) {
      for (TensorType* type : *types) kept.push_back(Ref::borrow(type));
    }
    program.instructions = each(given[3], [&](PyObject* step) {
      SharedInstruction instruction = make_instruction(step);
      if (instruction->borrows()) kept.push_back(Ref::borrow(step));
      return instruction;
    });
    // The buffer of a string tensor points at objects that the tensor owns.
    if (!program.constants.empty()) kept.push_back(Ref::borrow(given[2]));
    return result;
  });
}

PyObject* program_call(ProgramObject* self, PyObject* args, PyObject*) {
  return guarded([&] {
    Refs inputs = to_refs(args);
    return to_tuple(run_program(self->program, inputs));
  });
}

int program_traverse(ProgramObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  for (const Ref& object : self->kept) Py_VISIT(object.get());
  return 0;
}

void program_dealloc(ProgramObject* self) {
  PyObject_GC_UnTrack(self);
  std::destroy_at(&self->program);
  std::destroy_at(&self->kept);
  free_object(reinterpret_cast<PyObject*>(self));
}

Extension extension([](PyObject* module) {
  PyType_Slot slots[] = {{Py_tp_new, slot(program_new)},
                         {Py_tp_call, slot(program_call)},
                         {Py_tp_traverse, slot(program_traverse)},
                         {Py_tp_dealloc, slot(program_dealloc)},
                         {}};
  program_class = add_type(module, "tapeflow._src._native.Program", sizeof(ProgramObject),
                           Py_TPFLAGS_HAVE_GC, slots);
  static PyMethodDef functions[] = {
      {"prepare_instruction", prepare_instruction, METH_VARARGS, nullptr}, {}};
  check(PyModule_AddFunctions(module, functions) == 0);
});

}  // namespace

void register_instruction(const char* name, InstructionFactory factory) {
  factories()[name] = factory;
}

SharedInstruction make_instruction(PyObject* description) {
  if (PyCapsule_CheckExact(description)) return *in_capsule(description);
  PyObject* first = PyTuple_GetItem(description, 0);
  check(first != nullptr);
  return PyCapsule_CheckExact(first) ? *in_capsule(first) : parse_instruction(description);
}

std::vector<Place> to_places(PyObject* sequence) {
  Items pairs(sequence);
  std::vector<Place> places(pairs.size());
  std::transform(pairs.begin(), pairs.end(), places.begin(), to_place);
  return places;
}

std::vector<TensorType*> to_types(PyObject* sequence) {
  Items items(sequence);
  std::vector<TensorType*> types(items.size());
  std::transform(items.begin(), items.end(), types.begin(), as_type);
  return types;
}

bool is_program(PyObject* object) { return Py_IS_TYPE(object, program_class); }

const Program& as_program(PyObject* object) {
  if (!is_program(object)) raise(PyExc_TypeError, "expected a Program");
  return reinterpret_cast<ProgramObject*>(object)->program;
}

void Program::run(Buffer* inputs, Buffer* results) const {
  Scratch<Buffer, 9> all(1 + slot_count);
  all[0] = Buffer(nullptr, reinterpret_cast<char*>(const_cast<int64_t*>(sizes.data())));
  Buffer* slots = all.data() + 1;
  Buffer* next = std::move(inputs, inputs + input_types.size(), slots);
  std::copy(constants.begin(), constants.end(), next);
  for (const auto& instruction : instructions) instruction->run(slots);
  for (const Place& output : outputs) *results++ = output.share(slots);
}

void Program::check_inputs(const Refs& inputs) const {
  if (inputs.size() != input_types.size()) raise(PyExc_TypeError, "wrong number of inputs");
  for (size_t i = 0; i < inputs.size(); ++i) {
    TensorType* type = as_tensor(inputs[i].get())->type;
    if (type != input_types[i]) {
      PyErr_Format(PyExc_TypeError, "input %zu is %S, but the program was compiled for %S", i, type,
                   input_types[i]);
      throw PythonError{};
    }
  }
}

Refs run_program(const Program& program, Refs& inputs) {
  program.check_inputs(inputs);
  Scratch<Buffer, 4> buffers(inputs.size()), results(program.outputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    Tensor* tensor = as_eager(inputs[i].get());
    bool last_use =
        tensor == inputs[i].as<Tensor>() && Py_REFCNT(tensor) == 1 && !tensor->weak_references;
    buffers[i] = last_use ? std::move(tensor->buffer) : Buffer(tensor->buffer);
  }
  {
    ReleaseGil released(program.releases_gil);
    program.run(buffers.data(), results.data());
  }
  Refs outputs(program.outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    outputs[i] = make_tensor(program.output_types[i], std::move(results[i]));
  }
  return outputs;
}

}  // namespace tapeflow
