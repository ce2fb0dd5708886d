// Executables, and the per-thread context that they are called in.
#pragma once

#include "tensor/tensor.h"

namespace tapeflow {

// What watches this thread's ops, and where they run. Each field is null when there is nothing.
struct Context {
  PyObject* trace;      // The trace that ops are staged into.
  PyObject* recorders;  // A tuple of tapes and accumulators, outermost first.
  PyObject* device;     // That of the innermost tf.device block.
  PyObject* queue;      // That of the outermost asynchronous scope.
};

Context& context();

// A graph, with everything derived from it on demand. Ops, functions and backward passes all run
// as executables, and a tape entry is one call of an executable.
//
// An instance is a generic executable, whose graph has symbolic sizes, with values for those. What
// is derived from it comes from templates, which the generic one keeps in `derived`.
struct Executable {
  PyObject_HEAD PyObject* graph;  // Null in an instance, until Python asks for it.
  Executable* generic;            // Null unless this is an instance.
  PyObject* sizes;                // A tuple, in an instance.
  PyObject* program;    // A Program, or a callable from tensors to tensors; null until compiled.
  PyObject* recording;  // What the "prepare_recording" hook returned; null until recorded.
  PyObject* derived;    // Null until `derived_of` is called.
  uint64_t generation;  // When `program` was compiled; 0 if it has not been.
  bool dynamic;         // Some size depends on data, so Python runs the graph in pieces.
  bool effectful;
};

Executable* as_executable(PyObject* object);

// A dict of backward passes and other executables made from this one.
PyObject* derived_of(Executable* executable);

// What the templates that are kept under `key` give for an instance. Empty if Python has to derive
// it.
Ref from_templates(Executable* executable, PyObject* key);

// Whether a call would run an executable whole and unrecorded, and may do so on an accelerator.
bool is_offloaded(Executable* executable, const Refs& inputs);

// Runs an executable on tensors and variables, or stages it if there is a trace, and tells the
// recorders. `origin` is the op that staged nodes are credited to.
Refs call(Executable* executable, Refs inputs, PyObject* origin = Py_None);

}  // namespace tapeflow
