// Tensors and variables.
#pragma once

#include "tensor/memory.h"
#include "tensor/types.h"

namespace tapeflow {

// Immutable and row-major. Symbolic tensors are a Python subclass, and have no buffer. The
// buffer of a tensor that is on an accelerator or still in a queue has a storage but null data.
struct Tensor {
  PyObject_HEAD TensorType* type;
  uint64_t serial;  // What recorders know the tensor by. Addresses get reused; these do not.
  Buffer buffer;
  PyObject* weak_references;
  PyObject* attributes;  // A dict of those that users set, or null.
};

// The tensor in `value` carries the variable's serial, so an op may read it with no copy and a
// tape still credits the variable. Users never see that tensor itself.
struct Variable {
  PyObject_HEAD Tensor* value;  // Null until initialized.
  uint64_t serial;
  bool trainable;
};

extern PyTypeObject *tensor_class, *variable_class;

inline bool is_eager(PyObject* object) { return Py_IS_TYPE(object, tensor_class); }
inline bool is_variable(PyObject* object) {
  return !is_eager(object) && PyObject_TypeCheck(object, variable_class);
}

Ref make_tensor(TensorType* type, Buffer buffer);

// The serial of a tensor or variable.
uint64_t serial_of(PyObject* object);
// A variable's current tensor; anything else is returned as it is.
Ref value_of(PyObject* object);
// Says why `object` is not an eager tensor.
[[noreturn]] void reject(PyObject* object);
// Waits for a pending tensor, or gives the host's copy of one that is on an accelerator.
Tensor* bring_to_host(Tensor* tensor);

// An eager tensor, wherever its data is.
inline Tensor* as_tensor(PyObject* object) {
  if (!is_eager(object)) reject(object);
  return reinterpret_cast<Tensor*>(object);
}

// An eager tensor whose data can be read now. It lives as long as `object`.
inline Tensor* as_eager(PyObject* object) {
  Tensor* tensor = as_tensor(object);
  return tensor->buffer.data() ? tensor : bring_to_host(tensor);
}

// A variable stays on the device that it was made on.
void assign(Variable* variable, PyObject* tensor);

}  // namespace tapeflow
