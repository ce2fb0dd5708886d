// Asynchronous eager mode: programs that a worker thread runs later, in order.
#pragma once

#include "tensor/tensor.h"

namespace tapeflow {

// Whether a queue still takes work.
bool is_open(PyObject* queue);

// Queues a call of a Program, and returns tensors that are pending until it has run.
Refs enqueue(PyObject* queue, Ref program, const Refs& inputs);

// A pending buffer with the value of `tensor`, or with that of `fallback` if `tensor` fails.
Buffer enqueue_choice(PyObject* queue, Tensor* tensor, Tensor* fallback);

// Waits for everything in the queue, and raises its error if it has one.
void synchronize(PyObject* queue);

bool is_pending(const Tensor* tensor);

// Waits for a pending tensor and gives it its data, or raises the error of its op.
void settle(Tensor* tensor);

}  // namespace tapeflow
