// What batches.h needs. It comes first, so that it is compiled for every processor.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "executor/pool.h"
#include "linalg/problem.h"
#include "processor.h"
#include "tensor/memory.h"

#define TAPEFLOW_PRAGMA(text) _Pragma(#text)

// The functions between these two may use the given features of the processor.
#ifdef __clang__
#define TAPEFLOW_BEGIN_TARGET(features) \
  TAPEFLOW_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define TAPEFLOW_END_TARGET TAPEFLOW_PRAGMA(clang attribute pop)
#else
#define TAPEFLOW_BEGIN_TARGET(features) \
  TAPEFLOW_PRAGMA(GCC push_options) TAPEFLOW_PRAGMA(GCC target(features))
#define TAPEFLOW_END_TARGET TAPEFLOW_PRAGMA(GCC pop_options)
#endif
