#include "tensor/device.h"

#include "dispatch/executable.h"
#include "hooks.h"

namespace tapeflow {

bool accelerators_used = false;

namespace {

struct DeviceStorage : Storage {
  Ref device, array, host;
};

void release_device(Storage* storage) {
  HoldGil gil;
  delete static_cast<DeviceStorage*>(storage);
}

DeviceStorage* device_storage(const Tensor* tensor) {
  Storage* storage = tensor->buffer.storage();
  bool remote = storage && storage->destroy == release_device;
  return remote ? static_cast<DeviceStorage*>(storage) : nullptr;
}

// on_device(type, device, array): a tensor whose data is a back end's array.
PyObject* on_device(PyObject*, PyObject* args) {
  return guarded([&] {
    PyObject *type, *device, *array;
    check(PyArg_ParseTuple(args, "OOO", &type, &device, &array));
    accelerators_used = true;
    auto* storage = new DeviceStorage;
    storage->destroy = release_device;
    storage->device = Ref::borrow(device);
    storage->array = Ref::borrow(array);
    Buffer buffer(storage, nullptr);
    return make_tensor(as_type(type), std::move(buffer));
  });
}

// transfer(tensor, device)
PyObject* transfer_tensor(PyObject*, PyObject* args) {
  return guarded([&] {
    PyObject *tensor, *device;
    check(PyArg_ParseTuple(args, "OO", &tensor, &device));
    return transfer(as_tensor(tensor), device);
  });
}

// placed(tensor): a new tensor, on the device of the enclosing scope if there is one.
PyObject* placed(PyObject*, PyObject* tensor) {
  if (!context().device) return Py_NewRef(tensor);
  return guarded([&] { return transfer(as_tensor(tensor), context().device); });
}

Variable* as_initialized_variable(PyObject* object) {
  auto* variable = reinterpret_cast<Variable*>(object);
  if (!is_variable(object) || !variable->value) raise(PyExc_TypeError, "expected a variable");
  return variable;
}

bool is_sole_owner(const Variable* variable) {
  return Py_REFCNT(variable->value) == 1 && variable->value->buffer.storage()->shares == 1;
}

// owns_value(variable): whether nothing else can see the variable's data.
PyObject* owns_value(PyObject*, PyObject* variable) {
  return guarded([&] {
    return Ref::steal(PyBool_FromLong(is_sole_owner(as_initialized_variable(variable))));
  });
}

// hand_over(owners, variables, tensors, steps): gives each variable its tensor, and then exhausts
// the iterator `steps`, which may destroy the old data of `owners`. Returns False instead if one of
// those no longer owns its value. Neither a thread nor a signal handler can come in between.
PyObject* hand_over(PyObject*, PyObject* args) {
  return guarded([&] {
    PyObject *owners, *variable_list, *tensor_list, *steps;
    check(PyArg_ParseTuple(args, "OOOO", &owners, &variable_list, &tensor_list, &steps));
    Items variables(variable_list), tensors(tensor_list);
    if (variables.size() != tensors.size() || !PyIter_Check(steps)) {
      raise(PyExc_TypeError, "expected a tensor for each variable, and an iterator");
    }
    for (PyObject* owner : Items(owners)) {
      if (!is_sole_owner(as_initialized_variable(owner))) return Ref::borrow(Py_False);
    }
    Refs replaced;  // Freeing these may run Python code, so that comes last.
    for (size_t i = 0; i < variables.size(); ++i) {
      Variable* variable = as_initialized_variable(variables[i]);
      Ref value = make_tensor(as_tensor(tensors[i])->type, as_tensor(tensors[i])->buffer);
      value.as<Tensor>()->serial = variable->serial;
      replaced.push_back(Ref::borrow(variable->value));
      Py_SETREF(variable->value, reinterpret_cast<Tensor*>(value.release()));
    }
    while (PyObject* item = or_park([&] { return PyIter_Next(steps); })) Py_DECREF(item);
    check(!PyErr_Occurred());
    return Ref::borrow(Py_True);
  });
}

Extension extension([](PyObject* module) {
  static PyMethodDef functions[] = {{"on_device", on_device, METH_VARARGS, nullptr},
                                    {"owns_value", owns_value, METH_O, nullptr},
                                    {"hand_over", hand_over, METH_VARARGS, nullptr},
                                    {"transfer", transfer_tensor, METH_VARARGS, nullptr},
                                    {"placed", placed, METH_O, nullptr},
                                    {}};
  check(PyModule_AddFunctions(module, functions) == 0);
});

}  // namespace

PyObject* cpu() { return hooks.cpu; }

PyObject* device_of(const Tensor* tensor) {
  DeviceStorage* storage = device_storage(tensor);
  return storage ? storage->device.get() : cpu();
}

PyObject* device_array(const Tensor* tensor) {
  DeviceStorage* storage = device_storage(tensor);
  return storage ? storage->array.get() : nullptr;
}

void confirm(Tensor* tensor) {
  if (DeviceStorage* storage = device_storage(tensor)) {
    Ref::steal(PyObject_CallMethod(storage->device.get(), "confirm", "O", tensor));
  }
}

Tensor* host_copy(Tensor* tensor) {
  DeviceStorage* storage = device_storage(tensor);
  if (!storage->host) {
    Ref copy = Ref::steal(PyObject_CallMethod(storage->device.get(), "download", "O", tensor));
    if (as_eager(copy.get())->type != tensor->type) raise(PyExc_TypeError, "a copy changed type");
    if (!storage->host) storage->host = std::move(copy);
  }
  return storage->host.as<Tensor>();
}

Ref transfer(Tensor* tensor, PyObject* device) {
  Ref source = Ref::borrow(tensor);
  if (device_of(tensor) != device) {
    source = Ref::borrow(as_eager(source.get()));
    if (device != cpu())
      source = Ref::steal(PyObject_CallMethod(device, "upload", "O", source.get()));
  }
  return make_tensor(tensor->type, as_tensor(source.get())->buffer);
}

}  // namespace tapeflow
