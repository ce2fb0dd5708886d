#include "tape.h"

#include <algorithm>
#include <memory>
#include <unordered_map>
#include <unordered_set>

namespace tapeflow {
namespace {

using Serials = std::unordered_set<uint64_t>;

struct Entry {
  Ref routine, origin;
  bool is_rule = false;  // Then `routine` is a Python function from cotangents to cotangents.
  size_t input_count;
  std::vector<uint64_t> serials;  // Of the inputs, then the outputs.
  Refs values;                    // In the same order; empty where not kept.
};

// Shared, because a sweep runs Python code that may add to the tape or reset it.
using Entries = std::vector<std::shared_ptr<Entry>>;

struct Log {
  Entries entries;
  Serials tracked;
  Refs variables;
};

struct Tape {
  PyObject_HEAD Log* log;
  bool watches_variables;
};

PyTypeObject* tape_class;

// Whether eager entries note the user's line, which is too slow to do always.
bool notes_lines = false;

// While it lives, `backward_origin` tells errors whose derivative this thread is computing.
struct Undoing {
  static inline thread_local PyObject* origin = Py_None;
  PyObject* outer;
  explicit Undoing(PyObject* now) : outer(std::exchange(origin, now)) {}
  ~Undoing() { origin = outer; }
};

// The part of a table's cotangent that lookups gave, as pairs of values and indices.
struct Rows {
  Ref type;
  Refs pairs;
};

void watch(Log& log, PyObject* object) {
  if (log.tracked.insert(serial_of(object)).second && is_variable(object)) {
    log.variables.push_back(Ref::borrow(object));
  }
}

Entry& append(Log& log, PyObject* routine, const Refs& inputs, const Refs& outputs,
              const char* keep, PyObject* origin) {
  auto entry = std::make_shared<Entry>();
  entry->routine = Ref::borrow(routine);
  entry->origin = notes_lines && origin == Py_None ? call_python(hook("origin_here"), routine)
                                                   : Ref::borrow(origin);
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

class Sweep {
 public:
  Sweep(const Entries& all, const Refs& sources) {
    for (const Ref& source : sources) sources_.insert(serial_of(source.get()));
    needed_ = sources_;
    for (const auto& entry : all) {
      auto outputs = entry->serials.begin() + entry->input_count;
      if (std::none_of(entry->serials.begin(), outputs,
                       [&](uint64_t s) { return needed_.count(s); }))
        continue;
      needed_.insert(outputs, entry->serials.end());
      entries_.push_back(entry);
    }
  }

  void add(uint64_t serial, Ref cotangent) {
    Ref& sum = cotangents_[serial];
    sum = sum ? call_python(hook("accumulate"), sum.get(), cotangent.get()) : std::move(cotangent);
  }

  void run() {
    for (auto entry = entries_.rbegin(); entry != entries_.rend(); ++entry) step(**entry);
  }

  // A source's cotangent: a tensor, IndexedSlices, or nothing.
  Ref result(uint64_t serial) {
    auto rows = rows_.find(serial);
    if (rows != rows_.end() && !cotangents_.count(serial)) {
      return call_python(hook("slices_of"), rows->second.type.get(),
                         to_tuple(rows->second.pairs).get());
    }
    densify(serial);
    return find(serial);
  }

 private:
  Ref find(uint64_t serial) const {
    auto found = cotangents_.find(serial);
    return found == cotangents_.end() ? Ref() : found->second;
  }

  void densify(uint64_t serial) {
    auto rows = rows_.extract(serial);
    if (!rows) return;
    Ref dense = find(serial);
    cotangents_[serial] =
        call_python(hook("sum_rows"), rows.mapped().type.get(), to_tuple(rows.mapped().pairs).get(),
                    dense ? dense.get() : Py_None);
  }

  // The state of each input and output, which selects the backward routine. See derive/reverse.py.
  enum State : char { kAbsent, kWanted, kHasCotangent };

  std::string states_of(const Entry& entry) const {
    std::string states(entry.serials.size(), kAbsent);
    for (size_t i = 0; i < states.size(); ++i) {
      auto position = entry.serials.begin() + i;
      // An input that is passed twice hands its sum so far to one of the two places.
      if (cotangents_.count(*position) &&
          std::find(entry.serials.begin(), position, *position) == position) {
        states[i] = kHasCotangent;
      } else if (i < entry.input_count && needed_.count(*position)) {
        states[i] = kWanted;
      }
    }
    return states;
  }

  static Ref backward_of(Routine* routine, const std::string& states) {
    Ref key = Ref::steal(PyBytes_FromStringAndSize(states.data(), states.size()));
    Ref known = Ref::borrow(PyDict_GetItem(routine->derived, key.get()));
    return known ? known : call_python(hook("derive_backward"), routine, key.get());
  }

  // Takes the sum out of the table, so that the backward routine can add to it in place.
  Ref take(uint64_t serial, bool is_output) {
    Ref cotangent = find(serial);
    if (!is_output || !sources_.count(serial)) cotangents_.erase(serial);
    return cotangent;
  }

  void step(const Entry& entry) {
    auto outputs = entry.serials.begin() + entry.input_count;
    if (!rows_.empty() && !pass_rows(entry))
      std::for_each(outputs, entry.serials.end(), [&](auto s) { densify(s); });
    if (std::none_of(outputs, entry.serials.end(),
                     [&](uint64_t s) { return cotangents_.count(s); }))
      return;
    Undoing undoing(entry.origin.get());
    entry.is_rule ? apply_rule(entry) : apply_routine(entry);
  }

  // Keeps rows sparse on their way through an identity, such as the read of a variable.
  bool pass_rows(const Entry& entry) {
    uint64_t output = entry.serials.back();
    if (entry.is_rule || !rows_.count(output) || sources_.count(output) ||
        call_python(hook("is_identity"), entry.routine.get()).get() != Py_True)
      return false;
    Rows moved = std::move(rows_.extract(output).mapped());
    Rows& rows = rows_[entry.serials.front()];
    rows.type = moved.type;
    rows.pairs.insert(rows.pairs.end(), moved.pairs.begin(), moved.pairs.end());
    return true;
  }

  void apply_rule(const Entry& entry) {
    Refs cotangents;
    for (size_t i = entry.input_count; i < entry.serials.size(); ++i) {
      cotangents.push_back(take(entry.serials[i], true));
    }
    Refs shares = to_refs(call_python(entry.routine.get(), to_tuple(cotangents).get()).get());
    for (size_t i = 0; i < std::min(shares.size(), entry.input_count); ++i) {
      if (shares[i].get() != Py_None && needed_.count(entry.serials[i]))
        add(entry.serials[i], std::move(shares[i]));
    }
  }

  void apply_routine(const Entry& entry) {
    size_t count = entry.serials.size();
    Ref backward = backward_of(entry.routine.as<Routine>(), states_of(entry));
    PyObject *picks = PyTuple_GET_ITEM(backward.get(), 1),
             *targets = PyTuple_GET_ITEM(backward.get(), 2);
    if (PyTuple_GET_SIZE(targets) == 0) return;
    Refs arguments(PyTuple_GET_SIZE(picks));
    for (size_t i = 0; i < arguments.size(); ++i) {
      size_t pick = to_int(PyTuple_GET_ITEM(picks, i));
      arguments[i] = pick < count
                         ? entry.values[pick]
                         : take(entry.serials[pick - count], pick - count >= entry.input_count);
      if (!arguments[i])
        raise(PyExc_RuntimeError, "the tape did not keep a value that a gradient needs");
    }
    Routine* routine = as_routine(PyTuple_GET_ITEM(backward.get(), 0));
    Refs results = call(routine, std::move(arguments), entry.origin.get());
    for (Py_ssize_t i = 0, next = 0; i < PyTuple_GET_SIZE(targets); ++i) {
      PyObject* target = PyTuple_GET_ITEM(targets, i);
      if (PyLong_CheckExact(target)) {
        add(entry.serials[to_int(target)], std::move(results.at(next++)));
        continue;
      }
      // (input, type) takes two results: some rows of its cotangent, and their indices.
      Rows& rows = rows_[entry.serials[to_int(PyTuple_GET_ITEM(target, 0))]];
      rows.type = Ref::borrow(PyTuple_GET_ITEM(target, 1));
      rows.pairs.push_back(to_tuple({results.at(next), results.at(next + 1)}));
      next += 2;
    }
  }

  Entries entries_;
  Serials sources_, needed_;
  std::unordered_map<uint64_t, Ref> cotangents_;
  std::unordered_map<uint64_t, Rows> rows_;
};

// gradient(targets, cotangents, sources): the cotangent of each source, or None. Changes nothing.
PyObject* tape_gradient(Tape* self, PyObject* args) {
  return guarded([&] {
    PyObject *target_list, *cotangent_list, *source_list;
    check(PyArg_ParseTuple(args, "OOO", &target_list, &cotangent_list, &source_list));
    Refs targets = to_refs(target_list), cotangents = to_refs(cotangent_list),
         sources = to_refs(source_list);
    Sweep sweep(self->log->entries, sources);
    for (size_t i = 0; i < targets.size(); ++i)
      sweep.add(serial_of(targets[i].get()), cotangents.at(i));
    sweep.run();
    for (Ref& source : sources) source = sweep.result(serial_of(source.get()));
    return to_tuple(sources);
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
    PyObject *routine, *inputs, *outputs, *origin;
    check(PyArg_ParseTuple(args, "OOOO", &routine, &inputs, &outputs, &origin));
    tape_record(self, as_routine(routine), to_refs(inputs), to_refs(outputs), nullptr, origin);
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

PyObject* backward_origin(PyObject*, PyObject*) { return Py_NewRef(Undoing::origin); }

PyObject* note_lines(PyObject*, PyObject* flag) {
  notes_lines = flag == Py_True;
  Py_RETURN_NONE;
}

PyObject* tape_variables(Tape* self, PyObject*) {
  return guarded([&] { return to_tuple(self->log->variables); });
}

// entries(): (routine, input count, serials of the inputs and outputs, origin) for each call.
PyObject* tape_entries(Tape* self, PyObject*) {
  return guarded([&] {
    Refs rows;
    for (const auto& entry : Entries(self->log->entries)) {
      Refs serials;
      for (uint64_t serial : entry->serials)
        serials.push_back(Ref::steal(PyLong_FromUnsignedLongLong(serial)));
      rows.push_back(to_tuple({entry->routine, Ref::steal(PyLong_FromSize_t(entry->input_count)),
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
      Ref routine = entry->is_rule ? none() : entry->routine;
      self->log->entries.push_back(
          std::make_shared<Entry>(Entry{routine, entry->origin, entry->is_rule, entry->input_count,
                                        entry->serials, Refs(entry->serials.size())}));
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
  for (const auto& entry : self->log->entries) {
    Py_VISIT(entry->routine.get());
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
                                  method("variables", tape_variables, METH_NOARGS),
                                  method("entries", tape_entries, METH_NOARGS),
                                  method("reset", tape_reset, METH_NOARGS),
                                  {}};
  PyType_Slot slots[] = {{Py_tp_new, slot(tape_new)},     {Py_tp_traverse, slot(tape_traverse)},
                         {Py_tp_clear, slot(tape_clear)}, {Py_tp_dealloc, slot(tape_dealloc)},
                         {Py_tp_methods, methods},        {}};
  tape_class = add_type(module, "tapeflow._native.Tape", sizeof(Tape), Py_TPFLAGS_HAVE_GC, slots);
  static PyMethodDef functions[] = {method("note_lines", note_lines, METH_O),
                                    method("backward_origin", backward_origin, METH_NOARGS),
                                    {}};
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

void tape_record(PyObject* tape, Routine* routine, const Refs& inputs, const Refs& outputs,
                 const char* keep, PyObject* origin) {
  append(*reinterpret_cast<Tape*>(tape)->log, reinterpret_cast<PyObject*>(routine), inputs, outputs,
         keep, origin);
}

}  // namespace tapeflow
