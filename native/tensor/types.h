// Element types and tensor types.
#pragma once

#include "python.h"

namespace tapeflow {

// The base of Python's DType, with the fields that native code reads.
struct DType {
  PyObject_HEAD Py_ssize_t size;
  char format[4];  // For the buffer protocol; empty if it has no name for this type.
  bool differentiable;
};

// A dtype and a shape. Interned, so that a tensor's whole signature is one number.
struct TensorType {
  PyObject_HEAD DType* dtype;
  PyObject* dims;  // A tuple, or None for an unknown rank.
  PyObject* weak_references;
  uint64_t id;
  bool concrete;                 // Each size is a number.
  bool symbolic;                 // Some size is an expression.
  bool known;                    // Each size is one or the other. Python calls this `concrete`.
  PyObject* elements;            // `size` as an object, which may be an expression.
  bool opaque;                   // A list, which has no elements of its own. Python interns these.
  Py_ssize_t rank, size, bytes;  // Each is -1 when unknown.
  Py_ssize_t* extents;           // The shape, then the strides in bytes.
};

extern PyTypeObject* dtype_class;

constexpr Py_ssize_t kMaxRank = 64;  // The limit of NumPy and of the buffer protocol.

// `extents` has room for the strides too.
Ref interned_type(DType* dtype, Py_ssize_t rank, Py_ssize_t* extents);

TensorType* as_type(PyObject* object);

}  // namespace tapeflow
