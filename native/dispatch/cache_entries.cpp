#include "dispatch/cache_entries.h"

#include "dispatch/arguments.h"
#include "dispatch/executable.h"
#include "dispatch/holds.h"
#include "executor/queue.h"
#include "hooks.h"
#include "tensor/device.h"
#include "tensor/rows.h"

namespace tapeflow {
namespace {

// A pattern is the index of an output, None, a list, tuple, named tuple or dict of patterns, or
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

// The fields of a Transaction, which dispatch/transactions.py describes.
enum Field { kExecutable, kWrites, kReservations, kHasBarrier };

void write_variables(PyObject* writes, const Refs& written, const Refs& outputs) {
  std::vector<std::pair<Variable*, PyObject*>> values;
  std::vector<RowUpdate> updates;
  size_t next = outputs.size();
  for (Py_ssize_t i = PyTuple_GET_SIZE(writes); i-- > 0;) {
    PyObject *write = PyTuple_GET_ITEM(writes, i), *adds = PyTuple_GET_ITEM(write, 1);
    const Ref& variable = written.at(to_int(PyTuple_GET_ITEM(write, 0)));
    next -= adds == Py_None ? 1 : 2;
    if (adds == Py_None) {
      values.emplace_back(variable.as<Variable>(), outputs[next].get());
    } else {
      updates.emplace_back(variable, outputs[next], outputs[next + 1], adds == Py_True);
    }
  }
  // Variables change only once nothing can fail.
  for (size_t i = 0; accelerators_used && i < values.size(); ++i) {
    Ref old = Ref::borrow(values[i].first->value);
    if (old.get() == values[i].second) continue;  // A device has updated it in place.
    confirm(as_tensor(values[i].second));
    if (old) confirm(old.as<Tensor>());
  }
  for (auto update = updates.rbegin(); update != updates.rend(); ++update) update->commit();
  for (auto [variable, value] : values) assign(variable, value);
}

// Calls an executable where its operands are. In a device's scope, bringing the result back to a
// stream on the host would wait for all the work that the device has.
Refs call_outside_scope(Executable* executable, Refs inputs) {
  struct Suspended {
    PyObject* device = std::exchange(context().device, nullptr);
    ~Suspended() { Py_XSETREF(context().device, device); }
  } suspended;
  return call(executable, std::move(inputs));
}

// Moves each stream past the call's draws, and gives the call the state that it had.
void reserve_draws(PyObject* reservations, const Refs& written, Refs& inputs, Hold& hold) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(reservations); ++i) {
    PyObject* reservation = PyTuple_GET_ITEM(reservations, i);
    const Ref& stream = written.at(to_int(PyTuple_GET_ITEM(reservation, 0)));
    Ref before = value_of(stream.get());
    Refs after = call_outside_scope(as_executable(PyTuple_GET_ITEM(reservation, 1)), {stream});
    assign(stream.as<Variable>(), after.at(0).get());
    for (Ref& input : inputs) {
      if (input.get() == stream.get()) input = before;
    }
    if (PyTuple_GET_ITEM(reservation, 2) == Py_True) hold.drop(stream.get());
  }
}

// The variable that each of the last outputs is the new value of, or None for indices and rows.
Ref targets_of_outputs(PyObject* writes, const Refs& written) {
  Refs targets;
  for (PyObject* write : Items(writes)) {
    if (PyTuple_GET_ITEM(write, 1) == Py_None) {
      targets.push_back(written.at(to_int(PyTuple_GET_ITEM(write, 0))));
    } else {
      targets.resize(targets.size() + 2);
    }
  }
  return to_tuple(targets);
}

// An accelerator is shown the variables themselves, so that it can update them in place.
Refs call_whole(Executable* executable, Refs inputs, PyObject* writes, const Refs& written) {
  if (!accelerators_used || !is_offloaded(executable, inputs)) {
    return call(executable, std::move(inputs));
  }
  if (Ref queue = Ref::borrow(context().queue); queue && executable->effectful) {
    synchronize(queue.get());
  }
  return to_refs(call_python(hooks.transact_on_device, executable, to_tuple(inputs).get(),
                             targets_of_outputs(writes, written).get())
                     .get());
}

Refs run_transaction(PyObject* transaction, PyObject* targets, Refs inputs) {
  Executable* executable = as_executable(PyTuple_GET_ITEM(transaction, kExecutable));
  Refs written(PyTuple_GET_SIZE(targets));
  for (size_t i = 0; i < written.size(); ++i) {
    written[i] = held(targets, i);
    if (!is_variable(written[i].get())) raise(PyExc_ReferenceError, "a variable no longer exists");
  }
  if (PyTuple_GET_ITEM(transaction, kHasBarrier) == Py_True) {
    return to_refs(call_python(hooks.run_with_barriers, executable, to_tuple(inputs).get(),
                               to_tuple(written).get())
                       .get());
  }
  PyObject* writes = PyTuple_GET_ITEM(transaction, kWrites);
  if (written.empty()) return call_whole(executable, std::move(inputs), writes, written);
  Hold hold;
  for (const Ref& variable : written) hold.add(variable.get());
  hold.acquire();
  reserve_draws(PyTuple_GET_ITEM(transaction, kReservations), written, inputs, hold);
  Refs outputs = call_whole(executable, std::move(inputs), writes, written);
  write_variables(writes, written, outputs);
  return outputs;
}

// run_entry(entry, inputs), for calls that no dispatcher caches.
PyObject* run_entry_function(PyObject*, PyObject* args) {
  return guarded([&] {
    PyObject *entry, *inputs;
    check(PyArg_ParseTuple(args, "O!O", &PyTuple_Type, &entry, &inputs));
    return run_entry(entry, to_refs(inputs));
  });
}

Extension extension([](PyObject* module) {
  static PyMethodDef functions[] = {{"run_entry", run_entry_function, METH_VARARGS, nullptr}, {}};
  check(PyModule_AddFunctions(module, functions) == 0);
});

}  // namespace

Executable* executable_of(PyObject* entry) {
  return as_executable(PyTuple_GET_ITEM(PyTuple_GET_ITEM(entry, 0), kExecutable));
}

Ref run_entry(PyObject* entry, Refs inputs) {
  PyObject* captures = PyTuple_GET_ITEM(entry, 1);
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(captures); ++i) inputs.push_back(held(captures, i));
  Refs outputs =
      run_transaction(PyTuple_GET_ITEM(entry, 0), PyTuple_GET_ITEM(entry, 2), std::move(inputs));
  return fill(PyTuple_GET_ITEM(entry, 3), outputs);
}

}  // namespace tapeflow
