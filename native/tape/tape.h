// The tape: a list of executable calls.
#pragma once

#include "dispatch/executable.h"

namespace tapeflow {

bool is_tape(PyObject* object);

// Whether any input is tracked. Trainable variables become so here, if the tape watches them.
bool tape_watches(PyObject* tape, const Refs& inputs);

// `keep` has a flag for each input and then each output, set if a backward pass may read it.
// Null keeps them all.
void tape_record(PyObject* tape, Executable* executable, const Refs& inputs, const Refs& outputs,
                 const char* keep, PyObject* origin);

}  // namespace tapeflow
