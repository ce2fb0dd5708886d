#include "tensor/device.h"

#include "dispatch/executable.h"
#include "hooks.h"

namespace tapeflow {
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

Extension extension([](PyObject* module) {
  static PyMethodDef functions[] = {{"on_device", on_device, METH_VARARGS, nullptr},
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
