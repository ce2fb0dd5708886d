// Repeating a cached call. dispatch/cache_entries.py makes the entries.
#pragma once

#include "tensor/tensor.h"

namespace tapeflow {

// Runs (executable, captures, writes, pattern): assigns the variables, and arranges the results.
Ref run_entry(PyObject* entry, Refs inputs);

}  // namespace tapeflow
