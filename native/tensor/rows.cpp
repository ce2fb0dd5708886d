#include "tensor/rows.h"

#include <cstring>

namespace tapeflow {
namespace {

template <class T>
void add_row(char* target, const char* source, Py_ssize_t bytes) {
  auto* sums = reinterpret_cast<T*>(target);
  auto* terms = reinterpret_cast<const T*>(source);
  for (size_t i = 0; i < bytes / sizeof(T); ++i) sums[i] += terms[i];
}

void check_indices(const Tensor* indices, Py_ssize_t limit) {
  auto* index = reinterpret_cast<const int64_t*>(indices->buffer.data());
  for (Py_ssize_t i = 0; i < indices->type->size; ++i) {
    if (index[i] >= 0 && index[i] < limit) continue;
    throw Failure{"InvalidArgumentError", "cannot update a variable: index " +
                                              std::to_string(index[i]) + " is not in [0, " +
                                              std::to_string(limit) + ")"};
  }
}

}  // namespace

RowUpdate::RowUpdate(Ref variable, Ref indices, Ref rows, bool adds)
    : variable_(std::move(variable)),
      indices_(Ref::borrow(as_eager(indices.get()))),
      rows_(Ref::borrow(as_eager(rows.get()))),
      adds_(adds) {
  TensorType *count = indices_.as<Tensor>()->type, *given = rows_.as<Tensor>()->type;
  Ref value = value_of(variable_.get());
  Tensor* table = as_eager(value.get());
  check_indices(indices_.as<Tensor>(), table->type->bytes / (given->bytes / count->size));
  // The variable and `value` account for two references.
  if (table == value.as<Tensor>() && Py_REFCNT(table) == 2 && table->buffer.exclusive()) return;
  Buffer own = allocate(table->type->bytes);
  std::memcpy(own.data(), table->buffer.data(), table->type->bytes);
  assign(variable_.as<Variable>(), make_tensor(table->type, std::move(own)).get());
}

void RowUpdate::commit() const {
  const Tensor *indices = indices_.as<Tensor>(), *rows = rows_.as<Tensor>();
  auto* index = reinterpret_cast<const int64_t*>(indices->buffer.data());
  Py_ssize_t count = indices->type->size, bytes = rows->type->bytes / count;
  char* table = variable_.as<Variable>()->value->buffer.data();
  if (!table) return;  // A finalizer has just assigned a value that is not ready, which wins.
  auto* add = rows->type->dtype->size == sizeof(float) ? add_row<float> : add_row<double>;
  for (Py_ssize_t i = 0; i < count; ++i) {
    char *target = table + index[i] * bytes, *source = rows->buffer.data() + i * bytes;
    if (adds_) {
      add(target, source, bytes);
    } else {
      std::memcpy(target, source, bytes);
    }
  }
}

}  // namespace tapeflow
