#include "tape/tape.h"

#include "hooks.h"
#include "tape/sweep.h"

namespace tapeflow {
namespace {

struct Log {
  Entries entries;
  Serials tracked;
  Refs variables;
  Refs inquiries;   // Into the singular points that its calls have met. See transforms/singular/.
  Ref next_origin;  // The line of the call that has just met one, and is about to be recorded.
};

struct Tape {
  PyObject_HEAD Log* log;
  bool watches_variables;
};

PyTypeObject* tape_class;

// Whether eager entries note the user's line, which is too slow to do always.
bool notes_lines = false;

void watch(Log& log, PyObject* object) {
  if (log.tracked.insert(serial_of(object)).second && is_variable(object)) {
    log.variables.push_back(Ref::borrow(object));
  }
}

Entry& append(Log& log, PyObject* executable, const Refs& inputs, const Refs& outputs,
              const char* keep, PyObject* origin) {
  auto entry = std::make_shared<Entry>();
  entry->executable = Ref::borrow(executable);
  entry->origin = notes_lines && origin == Py_None ? call_python(hooks.origin_here, executable)
                                                   : Ref::borrow(origin);
  if (log.next_origin) entry->origin = std::exchange(log.next_origin, Ref());
  entry->input_count = inputs.size();
  entry->serials.reserve(inputs.size() + outputs.size());
  entry->values.reserve(inputs.size() + outputs.size());
  for (const Refs* group : {&inputs, &outputs}) {
    for (const Ref& value : *group) {
      uint64_t serial = serial_of(value.get());
      // No gradient flows through an input that was not tracked when it was used.
      entry->serials.push_back(group == &outputs || log.tracked.count(serial) ? serial : 0);
      entry->values.push_back(!keep || *keep++ ? value_of(value.get()) : Ref());
    }
  }
  for (const Ref& output : outputs) {
    if (output.as<Tensor>()->type->dtype->differentiable)
      log.tracked.insert(output.as<Tensor>()->serial);
  }
  log.entries.push_back(std::move(entry));
  return *log.entries.back();
}

// gradient(targets, cotangents, sources): the cotangent of each source, or None. Changes nothing.
PyObject* tape_gradient(Tape* self, PyObject* args) {
  return guarded([&] {
    PyObject *target_list, *cotangent_list, *source_list;
    check(PyArg_ParseTuple(args, "OOO", &target_list, &cotangent_list, &source_list));
    Refs targets = to_refs(target_list), cotangents = to_refs(cotangent_list),
         sources = to_refs(source_list);
    return to_tuple(sweep(self->log->entries, targets, cotangents, std::move(sources)));
  });
}

// tied(targets, sources): for each source, whether a gradient of None is to be zeros instead.
PyObject* tape_tied(Tape* self, PyObject* args) {
  return guarded([&] {
    PyObject *target_list, *source_list;
    check(PyArg_ParseTuple(args, "OO", &target_list, &source_list));
    Serials tied = tied_to(self->log->entries, to_refs(target_list));
    Refs flags = to_refs(source_list);
    for (Ref& flag : flags) flag = Ref::steal(PyBool_FromLong(tied.count(serial_of(flag.get()))));
    return to_tuple(flags);
  });
}

PyObject* tape_watch(Tape* self, PyObject* object) {
  return guarded([&] {
    watch(*self->log, object);
    return none();
  });
}

PyObject* tape_watches_method(PyObject* self, PyObject* inputs) {
  return guarded([&] { return Ref::steal(PyBool_FromLong(tape_watches(self, to_refs(inputs)))); });
}

PyObject* tape_tracks(Tape* self, PyObject* object) {
  return guarded(
      [&] { return Ref::steal(PyBool_FromLong(self->log->tracked.count(serial_of(object)))); });
}

PyObject* tape_record_method(PyObject* self, PyObject* args) {
  return guarded([&] {
    PyObject *executable, *inputs, *outputs, *origin;
    check(PyArg_ParseTuple(args, "OOOO", &executable, &inputs, &outputs, &origin));
    tape_record(self, as_executable(executable), to_refs(inputs), to_refs(outputs), nullptr,
                origin);
    return none();
  });
}

// record_rule(rule, inputs, outputs): `rule` maps the outputs' cotangents to those of the inputs.
PyObject* tape_record_rule(Tape* self, PyObject* args) {
  return guarded([&] {
    PyObject *rule, *input_list, *output_list;
    check(PyArg_ParseTuple(args, "OOO", &rule, &input_list, &output_list));
    Refs inputs = to_refs(input_list), outputs = to_refs(output_list);
    std::string keep(inputs.size() + outputs.size(), false);
    append(*self->log, rule, inputs, outputs, keep.data(), Py_None).is_rule = true;
    return none();
  });
}

PyObject* note_lines(PyObject*, PyObject* flag) {
  notes_lines = flag == Py_True;
  Py_RETURN_NONE;
}

// alert(inquiry, origin): the call that comes next has met a singular point.
PyObject* tape_alert(Tape* self, PyObject* args) {
  return guarded([&] {
    PyObject *inquiry, *origin;
    check(PyArg_ParseTuple(args, "OO", &inquiry, &origin));
    self->log->next_origin = Ref::borrow(origin);
    for (const Ref& known : self->log->inquiries) {
      if (known.get() == inquiry) return none();
    }
    self->log->inquiries.push_back(Ref::borrow(inquiry));
    return none();
  });
}

PyObject* tape_inquiries(Tape* self, PyObject*) {
  return guarded([&] { return to_tuple(self->log->inquiries); });
}

PyObject* tape_variables(Tape* self, PyObject*) {
  return guarded([&] { return to_tuple(self->log->variables); });
}

// entries(): (executable, input count, serials of the inputs and outputs, origin) for each call.
PyObject* tape_entries(Tape* self, PyObject*) {
  return guarded([&] {
    Refs rows;
    for (const auto& entry : Entries(self->log->entries)) {
      Refs serials;
      for (uint64_t serial : entry->serials)
        serials.push_back(Ref::steal(PyLong_FromUnsignedLongLong(serial)));
      rows.push_back(to_tuple({entry->executable, Ref::steal(PyLong_FromSize_t(entry->input_count)),
                               to_tuple(serials), entry->origin}));
    }
    return to_tuple(rows);
  });
}

int tape_clear(Tape* self) {
  Log dropped =
      std::exchange(*self->log, Log());  // Destructors may run Python code that looks here.
  return 0;
}

PyObject* tape_reset(Tape* self, PyObject*) {
  tape_clear(self);
  Py_RETURN_NONE;
}

// release(keep_outline): drops what a sweep needs. The outline is what `entries` tells of.
PyObject* tape_release(Tape* self, PyObject* keep_outline) {
  return guarded([&] {
    Entries dropped = std::exchange(self->log->entries, {});
    if (keep_outline != Py_True) {
      self->log->tracked = {};
      return none();
    }
    for (const auto& entry : dropped) {
      Ref executable = entry->is_rule ? none() : entry->executable;
      self->log->entries.push_back(std::make_shared<Entry>(
          Entry{executable, entry->origin, entry->is_rule, entry->input_count, entry->serials,
                Refs(entry->serials.size())}));
    }
    return none();
  });
}

PyObject* tape_new(PyTypeObject* cls, PyObject* args, PyObject*) {
  return guarded([&] {
    int watches_variables;
    check(PyArg_ParseTuple(args, "p", &watches_variables));
    auto log = std::make_unique<Log>();
    Ref result = Ref::steal(cls->tp_alloc(cls, 0));
    result.as<Tape>()->log = log.release();
    result.as<Tape>()->watches_variables = watches_variables;
    return result;
  });
}

int tape_traverse(Tape* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  for (const Ref& variable : self->log->variables) Py_VISIT(variable.get());
  for (const Ref& inquiry : self->log->inquiries) Py_VISIT(inquiry.get());
  for (const auto& entry : self->log->entries) {
    Py_VISIT(entry->executable.get());
    for (const Ref& value : entry->values) Py_VISIT(value.get());
  }
  return 0;
}

void tape_dealloc(Tape* self) {
  PyObject_GC_UnTrack(self);
  delete self->log;
  free_object(reinterpret_cast<PyObject*>(self));
}

template <class Method>
PyMethodDef method(const char* name, Method* function, int flags) {
  return {name, reinterpret_cast<PyCFunction>(slot(function)), flags, nullptr};
}

Extension extension([](PyObject* module) {
  static PyMethodDef methods[] = {method("watch", tape_watch, METH_O),
                                  method("watches", tape_watches_method, METH_O),
                                  method("tracks", tape_tracks, METH_O),
                                  method("release", tape_release, METH_O),
                                  method("record", tape_record_method, METH_VARARGS),
                                  method("record_rule", tape_record_rule, METH_VARARGS),
                                  method("gradient", tape_gradient, METH_VARARGS),
                                  method("tied", tape_tied, METH_VARARGS),
                                  method("variables", tape_variables, METH_NOARGS),
                                  method("entries", tape_entries, METH_NOARGS),
                                  method("alert", tape_alert, METH_VARARGS),
                                  method("inquiries", tape_inquiries, METH_NOARGS),
                                  method("reset", tape_reset, METH_NOARGS),
                                  {}};
  PyType_Slot slots[] = {{Py_tp_new, slot(tape_new)},     {Py_tp_traverse, slot(tape_traverse)},
                         {Py_tp_clear, slot(tape_clear)}, {Py_tp_dealloc, slot(tape_dealloc)},
                         {Py_tp_methods, methods},        {}};
  tape_class =
      add_type(module, "tapeflow._src._native.Tape", sizeof(Tape), Py_TPFLAGS_HAVE_GC, slots);
  static PyMethodDef functions[] = {method("note_lines", note_lines, METH_O), {}};
  check(PyModule_AddFunctions(module, functions) == 0);
});

}  // namespace

bool is_tape(PyObject* object) { return Py_IS_TYPE(object, tape_class); }

bool tape_watches(PyObject* object, const Refs& inputs) {
  auto* tape = reinterpret_cast<Tape*>(object);
  bool found = false;
  for (const Ref& input : inputs) {
    if (tape->watches_variables && is_variable(input.get()) && input.as<Variable>()->trainable) {
      watch(*tape->log, input.get());
    }
    found = found || tape->log->tracked.count(serial_of(input.get()));
  }
  return found;
}

void tape_record(PyObject* tape, Executable* executable, const Refs& inputs, const Refs& outputs,
                 const char* keep, PyObject* origin) {
  append(*reinterpret_cast<Tape*>(tape)->log, reinterpret_cast<PyObject*>(executable), inputs,
         outputs, keep, origin);
}

}  // namespace tapeflow
