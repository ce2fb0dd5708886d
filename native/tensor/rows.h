// Updating some rows of a variable in place, at the cost of those rows.
#pragma once

#include "tensor/tensor.h"

namespace tapeflow {

// It takes two steps, so that a call can fail before any of its variables has changed.
class RowUpdate {
 public:
  // Checks the int64 `indices`, and gives the variable a buffer of its own if it shares one.
  RowUpdate(Ref variable, Ref indices, Ref rows, bool adds);
  // Sets or adds the rows. Never fails.
  void commit() const;

 private:
  Ref variable_, indices_, rows_;
  bool adds_;
};

}  // namespace tapeflow
