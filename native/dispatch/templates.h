// Results that serve many sizes. templates/patterns.py makes them, and describes their programs.
#pragma once

#include "python.h"

namespace tapeflow {

// The result of the first template in a list whose guards hold for a tuple of sizes. Empty if there
// is none, or no list. None stands for sizes that take the slow path.
Ref first_fit(PyObject* templates, PyObject* sizes);

}  // namespace tapeflow
