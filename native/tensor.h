// Tensors and variables.
#pragma once

#include "memory.h"
#include "types.h"

namespace tapeflow {

// Immutable and row-major. Symbolic tensors are a Python subclass, and have no buffer.
struct Tensor {
  PyObject_HEAD TensorType* type;
  uint64_t serial;  // What recorders know the tensor by. Addresses get reused; these do not.
  Buffer buffer;
  PyObject* weak_references;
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
// Throws unless `object` is an eager tensor.
Tensor* as_eager(PyObject* object);
void assign(Variable* variable, PyObject* tensor);

}  // namespace tapeflow
