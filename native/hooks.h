// What native code needs from Python. `Hooks` in wiring/hook_types.py describes each field.
#pragma once

#include "python.h"

namespace tapeflow {

struct Hooks {
  // The slow paths.
  PyObject *compile, *run_on_device, *transact_on_device, *call_in_trace, *run_dynamic,
      *run_with_barriers, *describe, *reject, *prepare_recording, *derive_backward, *links_of,
      *is_identity, *accumulate, *slices_of, *sum_rows, *origin_here, *name_call_site,
      *graph_of_instance;
  // Objects that Python defines.
  PyObject *cpu, *unknown, *float32, *float64, *int32, *int64, *float_type, *int_type, *array_class,
      *scalar_class, *array_dtypes, *composite_types, *package_folder, *symbolic_size;
};

// Every field is None until `import tapeflow` calls `set_hooks`.
extern Hooks hooks;

}  // namespace tapeflow
