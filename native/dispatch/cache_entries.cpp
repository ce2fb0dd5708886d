#include "dispatch/cache_entries.h"

#include "dispatch/arguments.h"
#include "dispatch/executable.h"
#include "tensor/rows.h"

namespace tapeflow {
namespace {

// A template is the index of an output, None, a list, tuple, named tuple or dict of templates, or
// a function of all outputs.
Ref fill(PyObject* pattern, const Refs& outputs) {
  if (PyLong_CheckExact(pattern)) return outputs.at(to_int(pattern));
  if (pattern == Py_None) return none();
  if (PyDict_CheckExact(pattern)) {
    Ref result = Ref::steal(PyDict_New());
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(pattern, &position, &key, &value);) {
      check(PyDict_SetItem(result.get(), key, fill(value, outputs).get()) == 0);
    }
    return result;
  }
  if (!is_sequence(pattern) && !PyTuple_Check(pattern)) {
    return call_python(pattern, to_tuple(outputs).get());
  }
  Refs items = to_refs(pattern);
  for (Ref& item : items) item = fill(item.get(), outputs);
  Ref tuple = to_tuple(items);
  if (PyTuple_CheckExact(pattern)) return tuple;
  if (PyList_CheckExact(pattern)) return Ref::steal(PySequence_List(tuple.get()));
  return Ref::steal(PyTuple_Type.tp_new(Py_TYPE(pattern), to_tuple({tuple}).get(), nullptr));
}

// An entry refers weakly to the variables that were arguments. The caller keeps those alive.
Ref held(PyObject* tuple, Py_ssize_t index) {
  PyObject* item = PyTuple_GET_ITEM(tuple, index);
  return PyWeakref_CheckRef(item) ? call_python(item) : Ref::borrow(item);
}

// A write is (variable, None) for one output, or (variable, whether to add) for indices and rows.
void write_variables(PyObject* writes, const Refs& outputs) {
  std::vector<std::pair<Ref, PyObject*>> values;
  std::vector<RowUpdate> updates;
  size_t next = outputs.size();
  for (Py_ssize_t i = PyTuple_GET_SIZE(writes); i-- > 0;) {
    PyObject *write = PyTuple_GET_ITEM(writes, i), *adds = PyTuple_GET_ITEM(write, 1);
    Ref variable = held(write, 0);
    if (!is_variable(variable.get())) raise(PyExc_ReferenceError, "a variable no longer exists");
    next -= adds == Py_None ? 1 : 2;
    if (adds == Py_None) {
      values.emplace_back(std::move(variable), outputs[next].get());
    } else {
      updates.emplace_back(std::move(variable), outputs[next], outputs[next + 1], adds == Py_True);
    }
  }
  // Variables change only once nothing can fail.
  for (auto update = updates.rbegin(); update != updates.rend(); ++update) update->commit();
  for (auto& [variable, value] : values) assign(variable.as<Variable>(), value);
}

}  // namespace

Ref run_entry(PyObject* entry, Refs inputs) {
  PyObject *captures = PyTuple_GET_ITEM(entry, 1), *writes = PyTuple_GET_ITEM(entry, 2);
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(captures); ++i) inputs.push_back(held(captures, i));
  Refs outputs = call(as_executable(PyTuple_GET_ITEM(entry, 0)), std::move(inputs));
  if (PyTuple_GET_SIZE(writes)) write_variables(writes, outputs);
  return fill(PyTuple_GET_ITEM(entry, 3), outputs);
}

}  // namespace tapeflow
