// Allocators for tests, which turn a stray access into a crash at the place that makes it.
#pragma once

#include "tensor/memory.h"

namespace tapeflow {

// Returns an empty buffer when there is no memory.
using Allocator = Buffer (*)(size_t bytes);

// The allocator that TAPEFLOW_GUARD or a build with sanitizers asks for, or null.
Allocator checked_allocator();

}  // namespace tapeflow
