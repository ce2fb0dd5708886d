// DLPack for tensors in host memory. The structs follow the layout of DLPack 1.0.
#include <cstring>
#include <memory>

#include "tensor/tensor.h"

namespace tapeflow {
namespace {

constexpr int32_t kHost = 1;
constexpr uint64_t kReadOnly = 1, kIsCopied = 2;

struct Description {
  void* data;
  int32_t device_type, device_index, rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;  // Strides count elements, and may be null for row-major data.
  uint64_t byte_offset;
};

struct Legacy {
  static constexpr const char *kName = "dltensor", *kUsed = "used_dltensor";
  Description tensor;
  void* context;
  void (*deleter)(Legacy*);
};

struct Versioned {
  static constexpr const char *kName = "dltensor_versioned", *kUsed = "used_dltensor_versioned";
  uint32_t major = 1, minor = 0;
  void* context;
  void (*deleter)(Versioned*);
  uint64_t flags = kReadOnly;
  Description tensor;
};

// Holds a share of the buffer, so that no op writes over it while the consumer reads it.
template <class Managed>
struct Export {
  Managed managed{};
  Buffer buffer;
  std::vector<int64_t> extents;
};

template <class Managed>
Ref export_as(Tensor* tensor, uint8_t code, bool copy) {
  const TensorType& type = *tensor->type;
  auto owner = std::make_unique<Export<Managed>>();
  owner->buffer = copy ? allocate(type.bytes) : tensor->buffer;
  if (copy) {
    std::memcpy(owner->buffer.data(), tensor->buffer.data(), type.bytes);
    if constexpr (std::is_same_v<Managed, Versioned>) owner->managed.flags = kIsCopied;
  }
  owner->extents.assign(type.extents, type.extents + 2 * type.rank);
  int64_t *shape = owner->extents.data(), *strides = shape + type.rank;
  for (Py_ssize_t i = 0; i < type.rank; ++i) strides[i] /= type.dtype->size;
  auto bits = uint8_t(8 * type.dtype->size);
  owner->managed.tensor = {
      owner->buffer.data(), kHost, 0, int32_t(type.rank), code, bits, 1, shape, strides, 0};
  owner->managed.context = owner.get();
  owner->managed.deleter = [](Managed* self) {
    delete static_cast<Export<Managed>*>(self->context);
  };
  auto free_if_unused = [](PyObject* capsule) {
    if (!PyCapsule_IsValid(capsule, Managed::kName)) return;
    auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule, Managed::kName));
    managed->deleter(managed);
  };
  Ref capsule = Ref::steal(PyCapsule_New(&owner->managed, Managed::kName, free_if_unused));
  owner.release();
  return capsule;
}

// to_dlpack(tensor, type code, versioned, copy)
PyObject* to_dlpack(PyObject*, PyObject* args) {
  return guarded([&] {
    PyObject* object;
    unsigned char code;
    int versioned, copy;
    check(PyArg_ParseTuple(args, "Obpp", &object, &code, &versioned, &copy));
    if (as_tensor(object)->type->opaque) raise(PyExc_BufferError, "DLPack has no type for a list");
    Tensor* tensor = as_eager(object);
    return versioned ? export_as<Versioned>(tensor, code, copy)
                     : export_as<Legacy>(tensor, code, copy);
  });
}

template <class Managed>
struct Import : Storage {
  Managed* managed;
  explicit Import(Managed* source) : managed(source) {
    destroy = [](Storage* storage) {
      std::unique_ptr<Import> self(static_cast<Import*>(storage));
      HoldGil gil;  // Not every producer takes it for itself.
      if (self->managed->deleter) self->managed->deleter(self->managed);
    };
  }
};

// Whether kernels can read the data where it is.
bool is_usable(const Description& source, const TensorType& type, const char* data) {
  if (type.bytes == 0 || reinterpret_cast<uintptr_t>(data) % type.dtype->size) return false;
  for (int i = 0; source.strides && i < source.rank; ++i) {
    bool row_major = source.strides[i] * type.dtype->size == type.extents[type.rank + i];
    if (source.shape[i] != 1 && !row_major) return false;
  }
  return true;
}

Buffer row_major_copy(const Description& source, const TensorType& type, const char* data) {
  Buffer copy = allocate(type.bytes);
  Py_ssize_t item = type.dtype->size;
  for (Py_ssize_t position = 0; position < type.size; ++position) {
    int64_t offset = source.strides ? 0 : position, rest = position;
    for (int i = source.rank; source.strides && i-- > 0; rest /= source.shape[i]) {
      offset += rest % source.shape[i] * source.strides[i];
    }
    std::memcpy(copy.data() + position * item, data + offset * item, item);
  }
  return copy;
}

template <class Managed>
Ref import_as(PyObject* capsule, PyObject* make_type) {
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule, Managed::kName));
  if constexpr (std::is_same_v<Managed, Versioned>) {
    if (managed->major != 1) raise(PyExc_BufferError, "only version 1 of DLPack is supported");
  }
  const Description& source = managed->tensor;
  if (source.device_type != kHost) {
    raise(PyExc_BufferError, "only data in host memory can be imported; copy it to the CPU first");
  }
  Refs sizes;
  for (int i = 0; i < source.rank; ++i) {
    sizes.push_back(Ref::steal(PyLong_FromLongLong(source.shape[i])));
  }
  Ref type_object = Ref::steal(PyObject_CallFunction(make_type, "iiiO", source.code, source.bits,
                                                     source.lanes, to_tuple(sizes).get()));
  TensorType* type = as_type(type_object.get());
  // Nothing above has consumed the capsule, so its owner may try again after an error.
  check(PyCapsule_IsValid(capsule, Managed::kName) ||
        PyCapsule_GetPointer(capsule, Managed::kName));
  check(PyCapsule_SetName(capsule, Managed::kUsed) == 0);
  char* data = static_cast<char*>(source.data) + source.byte_offset;
  Buffer shared(new Import<Managed>(managed), data);
  return make_tensor(type,
                     is_usable(source, *type, data) ? shared : row_major_copy(source, *type, data));
}

// from_dlpack(capsule, make_type), where make_type takes (code, bits, lanes, dims).
PyObject* from_dlpack(PyObject*, PyObject* args) {
  return guarded([&] {
    PyObject *capsule, *make_type;
    check(PyArg_ParseTuple(args, "OO", &capsule, &make_type));
    if (PyCapsule_IsValid(capsule, Legacy::kName)) return import_as<Legacy>(capsule, make_type);
    if (PyCapsule_IsValid(capsule, Versioned::kName)) {
      return import_as<Versioned>(capsule, make_type);
    }
    throw Failure{"InvalidArgumentError", "expected a DLPack capsule that has not been used yet"};
  });
}

Extension extension([](PyObject* module) {
  static PyMethodDef functions[] = {{"to_dlpack", to_dlpack, METH_VARARGS, nullptr},
                                    {"from_dlpack", from_dlpack, METH_VARARGS, nullptr},
                                    {}};
  check(PyModule_AddFunctions(module, functions) == 0);
});

}  // namespace
}  // namespace tapeflow
