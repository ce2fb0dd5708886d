#include "dispatch/executable.h"

#include "dispatch/templates.h"
#include "executor/program.h"
#include "executor/queue.h"
#include "hooks.h"
#include "tape/tape.h"
#include "tensor/device.h"

namespace tapeflow {
namespace {

PyTypeObject* executable_class;
uint64_t generation = 1;  // Programs from before it are compiled again.

Ref program_of(Executable* executable) {
  if (uint64_t now = generation; executable->generation != now) {
    Ref key = Ref::steal(PyLong_FromUnsignedLongLong(now));
    Ref program = from_templates(executable, key.get());
    if (!program) program = call_python(hooks.compile, executable, key.get());
    Ref old =
        Ref::borrow(executable->program);  // Freeing it may run Python code, so that comes last.
    Py_XSETREF(executable->program, program.release());
    executable->generation = now;
  }
  return Ref::borrow(executable->program);
}

Refs run(const Ref& program, Refs& values) {
  if (is_program(program.get())) return run_program(as_program(program.get()), values);
  return to_refs(call_with(program.get(), values).get());
}

// A call in a device or asynchronous scope, or on values that are not in host memory.
Refs execute_placed(Executable* executable, Refs& values, const Context& now) {
  Ref queue = Ref::borrow(now.queue);
  // Effects keep their order with the Python code around them, and none follows an error.
  if (queue && executable->effectful) synchronize(queue.get());
  bool offloaded = now.device && now.device != cpu();
  for (const Ref& value : values) offloaded |= device_of(as_tensor(value.get())) != cpu();
  if (offloaded) {
    return to_refs(call_python(hooks.run_on_device, executable, to_tuple(values).get()).get());
  }
  Ref program = program_of(executable);
  bool queues =
      queue && is_open(queue.get()) && !executable->effectful && is_program(program.get());
  return queues ? enqueue(queue.get(), std::move(program), values) : run(program, values);
}

Refs execute(Executable* executable, Refs& values, const Context& now) {
  bool plain = !now.device && !now.queue;
  for (const Ref& value : values) plain &= as_tensor(value.get())->buffer.data() != nullptr;
  return plain ? run(program_of(executable), values) : execute_placed(executable, values, now);
}

Refs read_all(const Refs& inputs) {
  Refs values;
  values.reserve(inputs.size());
  for (const Ref& input : inputs) {
    values.push_back(value_of(input.get()));
    if (values.back().get() == Py_None) reject(input.get());
  }
  return values;
}

bool watches(PyObject* recorder, const Refs& inputs) {
  if (is_tape(recorder)) return tape_watches(recorder, inputs);
  return Ref::steal(PyObject_CallMethod(recorder, "watches", "(O)", to_tuple(inputs).get()))
             .get() == Py_True;
}

bool anyone_watches(PyObject* recorders, const Refs& inputs) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(recorders); ++i) {
    PyObject* recorder = PyTuple_GET_ITEM(recorders, i);
    if (watches(recorder, inputs)) return true;
  }
  return false;
}

// Runs the variant that also returns what derivatives will need, and shows that call to the
// recorders.
Refs call_recorded(Executable* executable, const Refs& inputs, Ref recorders, const Context& now) {
  if (!executable->recording) {
    static PyObject* key = PyUnicode_InternFromString("recording");
    Ref recording = from_templates(executable, key);
    if (!recording) recording = call_python(hooks.prepare_recording, executable, key);
    if (!executable->recording) executable->recording = recording.release();
  }
  PyObject* variant = PyTuple_GET_ITEM(executable->recording, 0);
  const char* keep = PyBytes_AS_STRING(PyTuple_GET_ITEM(executable->recording, 1));
  int64_t result_count = to_int(PyTuple_GET_ITEM(executable->recording, 2));
  if (variant != Py_None) executable = as_executable(variant);

  Refs values = read_all(inputs), shared = values, outputs = execute(executable, shared, now);
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(recorders.get()); ++i) {
    PyObject* recorder = PyTuple_GET_ITEM(recorders.get(), i);
    if (!watches(recorder, inputs)) continue;
    if (is_tape(recorder)) {
      tape_record(recorder, executable, values, outputs, keep, Py_None);
    } else {
      Ref::steal(PyObject_CallMethod(recorder, "record", "OOOO", executable, to_tuple(values).get(),
                                     to_tuple(outputs).get(), Py_None));
    }
  }
  outputs.resize(result_count);
  return outputs;
}

Ref new_instance(Executable* generic, PyObject* sizes) {
  Ref result = Ref::steal(executable_class->tp_alloc(executable_class, 0));
  auto* instance = result.as<Executable>();
  instance->generic = reinterpret_cast<Executable*>(Ref::borrow(generic).release());
  instance->sizes = Py_NewRef(sizes);
  instance->effectful = generic->effectful;
  return result;
}

PyObject* executable_graph(Executable* self, void*) {
  return guarded([&] {
    if (!self->graph) {
      Ref graph = call_python(hooks.graph_of_instance, self);
      if (!self->graph) self->graph = graph.release();
    }
    return Ref::borrow(self->graph);
  });
}

PyObject* executable_derived(Executable* self, void*) {
  return guarded([&] { return Ref::borrow(derived_of(self)); });
}

// Executable(graph), or Executable(generic, sizes)
PyObject* executable_new(PyTypeObject* cls, PyObject* args, PyObject*) {
  return guarded([&] {
    PyObject *graph, *sizes = nullptr;
    check(PyArg_UnpackTuple(args, "Executable", 1, 2, &graph, &sizes));
    if (sizes && !PyTuple_Check(sizes)) raise(PyExc_TypeError, "sizes must be a tuple");
    if (sizes) return new_instance(as_executable(graph), sizes);
    Ref dynamic = Ref::steal(PyObject_GetAttrString(graph, "dynamic"));
    Ref effectful = Ref::steal(PyObject_GetAttrString(graph, "effectful"));
    Ref result = Ref::steal(cls->tp_alloc(cls, 0));
    auto* executable = result.as<Executable>();
    executable->graph = Py_NewRef(graph);
    executable->dynamic = dynamic.get() == Py_True;
    executable->effectful = effectful.get() == Py_True;
    return result;
  });
}

PyObject* executable_call(Executable* self, PyObject* args, PyObject*) {
  return guarded([&] { return to_tuple(call(self, to_refs(args))); });
}

int executable_traverse(Executable* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(self->generic);
  for (PyObject* field : {self->graph, self->program, self->recording, self->derived})
    Py_VISIT(field);
  return 0;
}

void executable_dealloc(Executable* self) {
  PyObject_GC_UnTrack(self);
  for (PyObject* field : {self->graph, self->sizes, self->program, self->recording, self->derived})
    Py_XDECREF(field);
  Py_XDECREF(self->generic);
  free_object(reinterpret_cast<PyObject*>(self));
}

template <PyObject* Context::*field>
PyObject* get_field(PyObject*, PyObject*) {
  return Py_NewRef(context().*field ? context().*field : Py_None);
}

PyObject* current_recorders(PyObject*, PyObject*) {
  return context().recorders ? Py_NewRef(context().recorders) : PyTuple_New(0);
}

template <PyObject* Context::*field>
PyObject* set_field(PyObject*, PyObject* value) {
  Py_XSETREF(context().*field, value == Py_None ? nullptr : Py_NewRef(value));
  Py_RETURN_NONE;
}

PyObject* set_recorders(PyObject*, PyObject* recorders) {
  if (!PyTuple_CheckExact(recorders)) return PyErr_Format(PyExc_TypeError, "expected a tuple");
  Py_XSETREF(context().recorders, PyTuple_GET_SIZE(recorders) ? Py_NewRef(recorders) : nullptr);
  Py_RETURN_NONE;
}

PyObject* forget_programs(PyObject*, PyObject*) {
  ++generation;
  Py_RETURN_NONE;
}

Extension extension([](PyObject* module) {
  static PyMemberDef members[] = {
      {"generic", T_OBJECT, offsetof(Executable, generic), READONLY, nullptr},
      {"sizes", T_OBJECT, offsetof(Executable, sizes), READONLY, nullptr},
      {}};
  static PyGetSetDef properties[] = {
      {"graph", reinterpret_cast<getter>(slot(executable_graph)), nullptr, nullptr, nullptr},
      {"derived", reinterpret_cast<getter>(slot(executable_derived)), nullptr, nullptr, nullptr},
      {}};
  PyType_Slot slots[] = {{Py_tp_new, slot(executable_new)},
                         {Py_tp_getset, properties},
                         {Py_tp_call, slot(executable_call)},
                         {Py_tp_traverse, slot(executable_traverse)},
                         {Py_tp_dealloc, slot(executable_dealloc)},
                         {Py_tp_members, members},
                         {}};
  executable_class = add_type(module, "tapeflow._src._native.Executable", sizeof(Executable),
                              Py_TPFLAGS_HAVE_GC, slots);
  static PyMethodDef functions[] = {
      {"current_trace", get_field<&Context::trace>, METH_NOARGS, nullptr},
      {"current_device", get_field<&Context::device>, METH_NOARGS, nullptr},
      {"current_queue", get_field<&Context::queue>, METH_NOARGS, nullptr},
      {"current_recorders", current_recorders, METH_NOARGS, nullptr},
      {"set_trace", set_field<&Context::trace>, METH_O, nullptr},
      {"set_device", set_field<&Context::device>, METH_O, nullptr},
      {"set_queue", set_field<&Context::queue>, METH_O, nullptr},
      {"forget_programs", forget_programs, METH_NOARGS, nullptr},
      {"set_recorders", set_recorders, METH_O, nullptr},
      {}};
  check(PyModule_AddFunctions(module, functions) == 0);
});

}  // namespace

Context& context() {
  static thread_local Context current;
  return current;
}

Executable* as_executable(PyObject* object) {
  if (!Py_IS_TYPE(object, executable_class)) raise(PyExc_TypeError, "expected an Executable");
  return reinterpret_cast<Executable*>(object);
}

PyObject* derived_of(Executable* executable) {
  if (!executable->derived) {
    Ref table = Ref::steal(PyDict_New());
    if (!executable->derived) executable->derived = table.release();  // Another thread may have.
  }
  return executable->derived;
}

Ref from_templates(Executable* executable, PyObject* key) {
  if (!executable->generic) return Ref();
  Ref templates = Ref::borrow(PyDict_GetItem(derived_of(executable->generic), key));
  Ref found = first_fit(templates.get(), executable->sizes);
  return found.get() == Py_None ? Ref() : found;
}

bool is_offloaded(Executable* executable, const Refs& inputs) {
  const Context& now = context();
  if (now.trace || executable->dynamic) return false;
  bool offloaded = now.device && now.device != cpu();
  for (const Ref& input : inputs) {
    Ref value = value_of(input.get());
    if (!is_eager(value.get())) return false;
    offloaded |= device_array(value.as<Tensor>()) != nullptr;
  }
  Ref recorders = Ref::borrow(now.recorders);
  return offloaded && !(recorders && anyone_watches(recorders.get(), inputs));
}

Refs call(Executable* executable, Refs inputs, PyObject* origin) {
  const Context& now = context();
  if (now.trace || executable->dynamic) {
    PyObject* interpret = now.trace ? hooks.call_in_trace : hooks.run_dynamic;
    return to_refs(call_python(interpret, executable, to_tuple(inputs).get(), origin).get());
  }
  if (Ref recorders = Ref::borrow(now.recorders);
      recorders && anyone_watches(recorders.get(), inputs)) {
    return call_recorded(executable, inputs, std::move(recorders), now);
  }
  for (Ref& input : inputs) {
    if (is_eager(input.get())) continue;
    Ref value = value_of(input.get());
    if (value.get() != Py_None) input = std::move(value);
  }
  return execute(executable, inputs, now);
}

}  // namespace tapeflow
