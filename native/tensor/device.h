// Tensors whose data is in the memory of an accelerator. Devices themselves are Python objects.
#pragma once

#include "tensor/tensor.h"

namespace tapeflow {

// Whether any tensor has been on an accelerator. Until then, calls need not look for one.
extern bool accelerators_used;

PyObject* cpu();
PyObject* device_of(const Tensor* tensor);

// The back end's own array behind a tensor on an accelerator, and null for any other tensor.
PyObject* device_array(const Tensor* tensor);

// Waits for the checks that a tensor on an accelerator rests on, and raises if one has failed.
void confirm(Tensor* tensor);

// A host tensor with the same data, which lives as long as the data on the accelerator.
Tensor* host_copy(Tensor* tensor);

// The same data on `device`, which is copied only if it is elsewhere. The tensor is always a new
// one, because recorders tell a result from an operand by its serial.
Ref transfer(Tensor* tensor, PyObject* device);

}  // namespace tapeflow
