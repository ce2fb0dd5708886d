#include "tensor/lists.h"

#include <cstring>

namespace tapeflow {
namespace {

// It has no capacity, so no kernel ever writes to it.
struct List : Storage {
  std::vector<Item> items;
};

Shape shape_of(const TensorType* type) {
  if (type->opaque) return nullptr;
  if (!type->concrete) raise(PyExc_TypeError, "the shape of an item must be known");
  return std::make_shared<std::vector<Py_ssize_t>>(type->extents, type->extents + type->rank);
}

// pack_list(type, items): a list of tensors, with None for a hole.
PyObject* pack_list(PyObject*, PyObject* args) {
  return guarded([&] {
    PyObject *type, *tensors;
    check(PyArg_ParseTuple(args, "OO", &type, &tensors));
    if (!as_type(type)->opaque) raise(PyExc_TypeError, "expected the type of a list");
    Buffer list = new_list();
    for (const Ref& value : to_refs(tensors)) {
      Tensor* tensor = value.get() == Py_None ? nullptr : as_eager(value.get());
      items_of(list).push_back(tensor ? Item{tensor->buffer, shape_of(tensor->type)} : Item{});
    }
    return make_tensor(as_type(type), std::move(list));
  });
}

Ref unpack_item(const Item& item, PyObject* make_type) {
  Refs sizes;
  for (size_t i = 0; item.shape && i < item.shape->size(); ++i) {
    sizes.push_back(Ref::steal(PyLong_FromSsize_t((*item.shape)[i])));
  }
  Ref type = call_python(make_type, to_tuple(sizes).get());
  if (as_type(type.get())->opaque == bool(item.shape)) {
    raise(PyExc_TypeError, "an item is not of the kind that its list's type says");
  }
  return make_tensor(as_type(type.get()), item.buffer);
}

// unpack_list(list, make_type): its items, each of the type make_type(its shape).
PyObject* unpack_list(PyObject*, PyObject* args) {
  return guarded([&] {
    PyObject *value, *make_type;
    check(PyArg_ParseTuple(args, "OO", &value, &make_type));
    Tensor* tensor = as_eager(value);
    if (!tensor->type->opaque) raise(PyExc_TypeError, "expected a list");
    Buffer list = tensor->buffer;  // While it is shared, nothing changes it in place.
    Refs tensors;
    for (const Item& item : items_of(list)) {
      tensors.push_back(item.buffer.storage() ? unpack_item(item, make_type) : Ref());
    }
    return to_tuple(tensors);
  });
}

Extension extension([](PyObject* module) {
  static PyMethodDef functions[] = {{"pack_list", pack_list, METH_VARARGS, nullptr},
                                    {"unpack_list", unpack_list, METH_VARARGS, nullptr},
                                    {}};
  check(PyModule_AddFunctions(module, functions) == 0);
});

}  // namespace

Buffer new_list() {
  auto* list = new List;
  list->destroy = [](Storage* storage) { delete static_cast<List*>(storage); };
  // Null data would mean a tensor that is on a device, or not computed yet.
  return Buffer(list, reinterpret_cast<char*>(list));
}

std::vector<Item>& items_of(const Buffer& list) {
  return static_cast<List*>(list.storage())->items;
}

ItemType::ItemType(PyObject* type)
    : shape_(shape_of(as_type(type))), bytes_(as_type(type)->bytes) {}

Buffer ItemType::read(const Buffer& list, int64_t position) const {
  const std::vector<Item>& items = items_of(list);
  if (size_t(position) < items.size() && items[position].buffer.storage()) {
    const Shape& found = items[position].shape;
    if (found != shape_ && !(found && shape_ && *found == *shape_)) {
      throw Failure{"InvalidArgumentError", "an item of a list has an unexpected shape"};
    }
    return items[position].buffer;
  }
  if (!shape_) return new_list();
  Buffer zeros = allocate(bytes_);
  std::memset(zeros.data(), 0, bytes_);
  return zeros;
}

void ItemType::write(const Buffer& list, int64_t position, Buffer item) const {
  std::vector<Item>& items = items_of(list);
  if (items.size() <= size_t(position)) items.resize(position + 1);
  items[position] = {std::move(item), shape_};
}

}  // namespace tapeflow
