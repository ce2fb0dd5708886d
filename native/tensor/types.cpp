#include "tensor/types.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "hooks.h"

namespace tapeflow {

PyTypeObject* dtype_class;

namespace {

PyTypeObject* type_class;
auto& interned = *new std::unordered_map<std::string, TensorType*>;
uint64_t next_id = 1;

int dtype_init(DType* self, PyObject* args, PyObject*) {
  const char* format;
  int differentiable;
  if (!PyArg_ParseTuple(args, "nsp", &self->size, &format, &differentiable)) return -1;
  std::strncpy(self->format, format, sizeof self->format - 1);
  self->differentiable = differentiable;
  return 0;
}

// The result lasts until the next call, so that a lookup allocates nothing.
const std::string& key_of(const DType* dtype, Py_ssize_t rank, const Py_ssize_t* extents) {
  static std::string& key = *new std::string;
  key.assign(reinterpret_cast<const char*>(&dtype), sizeof dtype);
  if (rank < 0) return key += '?';
  return key.append(reinterpret_cast<const char*>(extents), rank * sizeof *extents);
}

// Reads `dims` into `extents`, and returns the rank. An unknown size is -1. A symbolic one is minus
// its address, unless its scope wants it pinned.
Py_ssize_t read_dims(PyObject* dims, Py_ssize_t* extents) {
  if (dims == Py_None) return -1;
  if (!PyTuple_CheckExact(dims)) raise(PyExc_TypeError, "dims must be a tuple or None");
  Py_ssize_t rank = PyTuple_GET_SIZE(dims);
  if (rank > kMaxRank) throw Failure{"ShapeError", "a tensor may have at most 64 axes"};
  for (Py_ssize_t i = 0; i < rank; ++i) {
    PyObject* size = PyTuple_GET_ITEM(dims, i);
    if (size == hooks.unknown) {
      extents[i] = -1;
      continue;
    }
    if (reinterpret_cast<PyObject*>(Py_TYPE(size)) == hooks.symbolic_size) {
      int small =
          PyObject_IsTrue(Ref::steal(PyObject_CallMethod(size, "needs_value", nullptr)).get());
      check(small >= 0);
      extents[i] = -reinterpret_cast<Py_ssize_t>(size);
      if (!small) continue;
    }
    extents[i] = PyNumber_AsSsize_t(size, nullptr);
    check(!PyErr_Occurred());
    if (extents[i] < 0) {
      throw Failure{"ShapeError", "a size must not be negative, got " + std::to_string(extents[i])};
    }
  }
  return rank;
}

Ref to_dims(Py_ssize_t rank, const Py_ssize_t* extents) {
  if (rank < 0) return none();
  Refs sizes;
  for (Py_ssize_t i = 0; i < rank; ++i) {
    Py_ssize_t extent = extents[i];
    sizes.push_back(extent >= 0    ? Ref::steal(PyLong_FromSsize_t(extent))
                    : extent == -1 ? Ref::borrow(hooks.unknown)
                                   : Ref::borrow(reinterpret_cast<PyObject*>(-extent)));
  }
  return to_tuple(sizes);
}

// Writes row-major strides after the extents and returns the number of elements.
Py_ssize_t lay_out(Py_ssize_t item_size, Py_ssize_t rank, Py_ssize_t* extents) {
  Py_ssize_t stride = item_size, size = 1;
  for (Py_ssize_t i = rank; i-- > 0;) {
    extents[rank + i] = stride;
    if (__builtin_mul_overflow(stride, std::max<Py_ssize_t>(extents[i], 1), &stride) ||
        stride >> 60) {
      throw Failure{"ResourceExhaustedError", "a tensor of this shape would take over 2^60 bytes"};
    }
    size *= extents[i];
  }
  return size;
}

Ref product_of(PyObject* dims) {
  Ref product = Ref::steal(PyLong_FromLong(1));
  for (const Ref& size : to_refs(dims)) {
    product = Ref::steal(PyNumber_Multiply(size.get(), product.get()));
  }
  return product;
}

// A product of symbolic sizes is slow to make, and most types are never asked for theirs.
PyObject* type_size(TensorType* self, void*) {
  return guarded([&] {
    if (!self->elements) {
      Ref product = product_of(self->dims);
      if (!self->elements) self->elements = product.release();  // Another thread may have.
    }
    return Ref::borrow(self->elements);
  });
}

PyObject* type_bytes(TensorType* self, void*) {
  if (!self->symbolic || !self->known) return PyLong_FromSsize_t(self->bytes);
  return guarded([&] {
    Ref each = Ref::steal(PyLong_FromSsize_t(self->dtype->size));
    return Ref::steal(PyNumber_Multiply(Ref::steal(type_size(self, nullptr)).get(), each.get()));
  });
}

PyObject* type_new(PyTypeObject*, PyObject* args, PyObject*) {
  return guarded([&] {
    DType* dtype;
    PyObject* given;
    check(PyArg_ParseTuple(args, "O!O", dtype_class, &dtype, &given));
    Py_ssize_t extents[2 * kMaxRank], rank = read_dims(given, extents);
    return interned_type(dtype, rank, extents);
  });
}

// OpaqueType(dtype, concrete)
PyObject* opaque_type_new(PyTypeObject* cls, PyObject* args, PyObject*) {
  return guarded([&] {
    DType* dtype;
    int concrete;
    check(PyArg_ParseTuple(args, "O!p", dtype_class, &dtype, &concrete));
    Ref result = Ref::steal(cls->tp_alloc(cls, 0));
    auto* type = result.as<TensorType>();
    type->dtype = reinterpret_cast<DType*>(Py_NewRef(dtype));
    type->dims = none().release();
    type->id = next_id++;
    type->concrete = type->known = concrete, type->opaque = true;
    type->elements = PyLong_FromLong(0);
    type->extents = new Py_ssize_t[2]();
    return result;
  });
}

void type_dealloc(TensorType* self) {
  auto found = interned.find(key_of(self->dtype, self->rank, self->extents));
  if (found != interned.end() && found->second == self) interned.erase(found);
  if (self->weak_references) PyObject_ClearWeakRefs(reinterpret_cast<PyObject*>(self));
  delete[] self->extents;
  Py_DECREF(self->dims);
  Py_XDECREF(self->elements);
  Py_DECREF(self->dtype);
  free_object(reinterpret_cast<PyObject*>(self));
}

Extension extension([](PyObject* module) {
  static PyMemberDef dtype_members[] = {
      {"size", T_PYSSIZET, offsetof(DType, size), READONLY, nullptr},
      {"differentiable", T_BOOL, offsetof(DType, differentiable), READONLY, nullptr},
      {}};
  PyType_Slot dtype_slots[] = {{Py_tp_init, slot(dtype_init)}, {Py_tp_members, dtype_members}, {}};
  dtype_class = add_type(module, "tapeflow._src._native.DType", sizeof(DType), Py_TPFLAGS_BASETYPE,
                         dtype_slots);

  static PyMemberDef members[] = {
      {"dtype", T_OBJECT, offsetof(TensorType, dtype), READONLY, nullptr},
      {"dims", T_OBJECT, offsetof(TensorType, dims), READONLY, nullptr},
      {"concrete", T_BOOL, offsetof(TensorType, known), READONLY, nullptr},
      {"symbolic", T_BOOL, offsetof(TensorType, symbolic), READONLY, nullptr},
      {"__weaklistoffset__", T_PYSSIZET, offsetof(TensorType, weak_references), READONLY, nullptr},
      {}};
  static PyGetSetDef properties[] = {
      {"size", reinterpret_cast<getter>(slot(type_size)), nullptr, nullptr, nullptr},
      {"bytes", reinterpret_cast<getter>(slot(type_bytes)), nullptr, nullptr, nullptr},
      {}};
  PyType_Slot slots[] = {{Py_tp_new, slot(type_new)},
                         {Py_tp_getset, properties},
                         {Py_tp_dealloc, slot(type_dealloc)},
                         {Py_tp_members, members},
                         {}};
  type_class = add_type(module, "tapeflow._src._native.TensorType", sizeof(TensorType),
                        Py_TPFLAGS_BASETYPE, slots);
  PyType_Slot opaque_slots[] = {{Py_tp_base, type_class}, {Py_tp_new, slot(opaque_type_new)}, {}};
  add_type(module, "tapeflow._src._native.OpaqueType", sizeof(TensorType), Py_TPFLAGS_BASETYPE,
           opaque_slots);
});

}  // namespace

Ref interned_type(DType* dtype, Py_ssize_t rank, Py_ssize_t* extents) {
  if (auto found = interned.find(key_of(dtype, rank, extents)); found != interned.end()) {
    return Ref::borrow(found->second);
  }

  bool known = rank >= 0 && std::count(extents, extents + rank, -1) == 0;
  bool symbolic = rank > 0 && *std::min_element(extents, extents + rank) < -1;
  bool concrete = known && !symbolic;
  Py_ssize_t size = concrete ? lay_out(dtype->size, rank, extents) : -1;
  Ref dims = to_dims(rank, extents);
  Ref elements = known && symbolic ? Ref() : Ref::steal(PyLong_FromSsize_t(size));
  Ref result = Ref::steal(type_class->tp_alloc(type_class, 0));
  auto* type = result.as<TensorType>();
  type->dtype = reinterpret_cast<DType*>(Py_NewRef(dtype));
  type->dims = dims.release();
  type->id = next_id++;
  type->concrete = concrete, type->symbolic = symbolic, type->known = known;
  type->elements = elements.release();
  type->rank = rank, type->size = size, type->bytes = concrete ? size * dtype->size : -1;
  type->extents = new Py_ssize_t[2 * std::max<Py_ssize_t>(rank, 1)];
  std::copy_n(extents, std::max<Py_ssize_t>(concrete ? 2 * rank : rank, 0), type->extents);
  // Allocating may have run the collector, and through it another thread that made this type.
  return Ref::borrow(interned.emplace(key_of(dtype, rank, extents), type).first->second);
}

TensorType* as_type(PyObject* object) {
  if (!PyObject_TypeCheck(object, type_class)) raise(PyExc_TypeError, "expected a TensorType");
  return reinterpret_cast<TensorType*>(object);
}

}  // namespace tapeflow
