// The values of a ListType. Needs no GIL.
#pragma once

#include <memory>

#include "tensor/tensor.h"

namespace tapeflow {

using Shape = std::shared_ptr<const std::vector<Py_ssize_t>>;

// An item with no buffer is a hole, which reads as zeros. One with no shape is a list.
struct Item {
  Buffer buffer;
  Shape shape;
};

Buffer new_list();
std::vector<Item>& items_of(const Buffer& list);

// What an instruction knows of the items that it reads or writes.
class ItemType {
 public:
  explicit ItemType(PyObject* type);  // Needs the GIL.

  int64_t bytes() const { return bytes_; }
  // Throws if the item has another shape: kernels trust their types.
  Buffer read(const Buffer& list, int64_t position) const;
  void write(const Buffer& list, int64_t position, Buffer item) const;

 private:
  Shape shape_;
  int64_t bytes_;
};

}  // namespace tapeflow
