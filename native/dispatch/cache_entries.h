// Repeating a cached call. dispatch/cache_entries.py makes the entries.
#pragma once

#include "dispatch/executable.h"

namespace tapeflow {

Executable* executable_of(PyObject* entry);

// Runs (executable, captures, writes, pattern): assigns the variables, and arranges the results.
Ref run_entry(PyObject* entry, Refs inputs);

}  // namespace tapeflow
