// The entries of a tape, and the reverse sweep over them.
#pragma once

#include <memory>
#include <unordered_set>

#include "dispatch/executable.h"

namespace tapeflow {

using Serials = std::unordered_set<uint64_t>;

struct Entry {
  Ref executable, origin;
  bool is_rule = false;  // Then `executable` is a Python function from cotangents to cotangents.
  size_t input_count;
  std::vector<uint64_t> serials;  // Of the inputs, then the outputs.
  Refs values;                    // In the same order; empty where not kept.
};

// Shared, because a sweep runs Python code that may add to the tape or reset it.
using Entries = std::vector<std::shared_ptr<Entry>>;

// The cotangent of each source: a tensor, IndexedSlices, or nothing.
Refs sweep(const Entries& entries, const Refs& targets, const Refs& cotangents, Refs sources);

// The values from which a path to a target passes through a tie. See primitives/ties.py.
Serials tied_to(Entries entries, const Refs& targets);

}  // namespace tapeflow
