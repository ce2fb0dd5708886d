#include "executor/program.h"

#include <map>

namespace tapeflow {
namespace {

struct ProgramObject {
  PyObject_HEAD Program* program;
  PyObject* description;  // Owns every Python object that the program borrows.
};

PyTypeObject* program_class;

std::map<std::string, InstructionFactory>& factories() {
  static std::map<std::string, InstructionFactory> table;
  return table;
}

std::unique_ptr<Instruction> make_instruction(PyObject* description) {
  Ref name = Ref::steal(PySequence_GetItem(description, 0));
  Ref arguments = Ref::steal(PyTuple_GetSlice(description, 1, PY_SSIZE_T_MAX));
  const char* text = PyUnicode_AsUTF8(name.get());
  check(text != nullptr);
  auto factory = factories().find(text);
  if (factory == factories().end()) raise(PyExc_ValueError, "unknown instruction");
  return factory->second(arguments.get());
}

// Program(slot_count, input_types, constants, instructions, outputs, output_types, releases_gil)
PyObject* program_new(PyTypeObject* cls, PyObject* args, PyObject*) {
  return guarded([&] {
    auto program = std::make_unique<Program>();
    Py_ssize_t slot_count;
    PyObject *input_types, *constants, *instructions, *outputs, *output_types;
    int releases_gil;
    check(PyArg_ParseTuple(args, "nOOOOOp", &slot_count, &input_types, &constants, &instructions,
                           &outputs, &output_types, &releases_gil));
    program->slot_count = slot_count;
    program->releases_gil = releases_gil;
    program->outputs = to_places(outputs);
    for (Ref& type : to_refs(input_types)) program->input_types.push_back(as_type(type.get()));
    for (Ref& type : to_refs(output_types)) program->output_types.push_back(as_type(type.get()));
    for (Ref& tensor : to_refs(constants))
      program->constants.push_back(as_eager(tensor.get())->buffer);
    for (Ref& step : to_refs(instructions))
      program->instructions.push_back(make_instruction(step.get()));

    Ref result = Ref::steal(cls->tp_alloc(cls, 0));
    result.as<ProgramObject>()->program = program.release();
    result.as<ProgramObject>()->description = Py_NewRef(args);
    return result;
  });
}

PyObject* program_call(ProgramObject* self, PyObject* args, PyObject*) {
  return guarded([&] {
    Refs inputs = to_refs(args);
    return to_tuple(run_program(*self->program, inputs));
  });
}

int program_traverse(ProgramObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(self->description);
  return 0;
}

void program_dealloc(ProgramObject* self) {
  PyObject_GC_UnTrack(self);
  delete self->program;
  Py_XDECREF(self->description);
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
});

}  // namespace

void register_instruction(const char* name, InstructionFactory factory) {
  factories()[name] = factory;
}

std::vector<Place> to_places(PyObject* sequence) {
  std::vector<Place> places;
  for (const Ref& item : to_refs(sequence)) {
    std::vector<int64_t> pair = to_ints(item.get());
    places.push_back({pair.at(0), pair.at(1)});
  }
  return places;
}

bool is_program(PyObject* object) { return Py_IS_TYPE(object, program_class); }

const Program& as_program(PyObject* object) {
  if (!is_program(object)) raise(PyExc_TypeError, "expected a Program");
  return *reinterpret_cast<ProgramObject*>(object)->program;
}

void Program::run(Buffer* inputs, Buffer* results) const {
  Scratch<Buffer, 8> slots(slot_count);
  Buffer* next = std::move(inputs, inputs + input_types.size(), slots.data());
  std::copy(constants.begin(), constants.end(), next);
  for (const auto& instruction : instructions) instruction->run(slots.data());
  for (const Place& output : outputs) *results++ = output.share(slots.data());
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
