#include "tensor/tensor.h"

#include <cstring>
#include <memory>

#include "dispatch/executable.h"
#include "executor/queue.h"
#include "hooks.h"
#include "tensor/device.h"

namespace tapeflow {

PyTypeObject *tensor_class, *variable_class;

namespace {

uint64_t next_serial = 1;

// Memory that a Python object owns, such as a NumPy array.
struct ForeignStorage : Storage {
  Py_buffer view;
};

void release_foreign(Storage* storage) {
  auto* foreign = static_cast<ForeignStorage*>(storage);
  HoldGil gil;
  PyBuffer_Release(&foreign->view);
  delete foreign;
}

// Only attributes can put an eager tensor in a cycle, so the collector learns of it with the first.
PyObject* untracked_tensor() {
  // A collection would run finalizers, and callers count on no Python code running here.
  bool collects = PyGC_Disable();
  Tensor* tensor = PyObject_GC_New(Tensor, tensor_class);
  if (collects) PyGC_Enable();
  if (tensor) tensor->weak_references = tensor->attributes = nullptr;
  return reinterpret_cast<PyObject*>(tensor);
}

void track(PyObject* tensor) {
  if (!PyObject_GC_IsTracked(tensor)) PyObject_GC_Track(tensor);
}

int tensor_set_attribute(PyObject* self, PyObject* name, PyObject* value) {
  track(self);
  return PyObject_GenericSetAttr(self, name, value);
}

PyObject* tensor_attributes(PyObject* self, void*) {
  track(self);
  return PyObject_GenericGetDict(self, nullptr);
}

int tensor_traverse(Tensor* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(self->attributes);
  return 0;
}

Ref new_tensor(PyTypeObject* cls, TensorType* type, Buffer buffer) {
  Ref result = Ref::steal(cls == tensor_class ? untracked_tensor() : cls->tp_alloc(cls, 0));
  auto* tensor = result.as<Tensor>();
  tensor->type = reinterpret_cast<TensorType*>(Py_NewRef(type));
  tensor->serial = next_serial++;
  new (&tensor->buffer) Buffer(std::move(buffer));
  return result;
}

PyObject* tensor_new(PyTypeObject* cls, PyObject* args, PyObject*) {
  return guarded([&] {
    if (cls == tensor_class || PyTuple_GET_SIZE(args) == 0) {
      raise(PyExc_TypeError, "make tensors with tf.constant or tf.convert_to_tensor");
    }
    return new_tensor(cls, as_type(PyTuple_GET_ITEM(args, 0)), Buffer());
  });
}

void tensor_dealloc(Tensor* self) {
  PyObject_GC_UnTrack(self);
  if (self->weak_references) PyObject_ClearWeakRefs(reinterpret_cast<PyObject*>(self));
  Py_XDECREF(self->attributes);
  self->buffer.~Buffer();
  Py_DECREF(self->type);
  free_object(reinterpret_cast<PyObject*>(self));
}

// Lists and strings. Of the dtypes with no format, the other one is bfloat16.
bool holds_pointers(const TensorType* type) {
  return type->opaque || (!type->dtype->format[0] && !type->dtype->differentiable);
}

int tensor_get_buffer(Tensor* self, Py_buffer* view, int flags) {
  view->obj = nullptr;
  // NumPy asks for a writable buffer first, and throwing would take most of the time of a read.
  if (flags & PyBUF_WRITABLE) {
    PyErr_SetString(PyExc_BufferError, "tensors are read-only");
    return -1;
  }
  return guarded([&] {
    TensorType* type = self->type;
    if (!self->buffer.storage()) raise(PyExc_BufferError, "a symbolic tensor has no data");
    if (holds_pointers(type)) raise(PyExc_BufferError, "only numbers have a buffer; use .numpy()");
    if ((flags & PyBUF_FORMAT) && !type->dtype->format[0]) {
      raise(PyExc_BufferError, "the buffer protocol has no format for this dtype; use .numpy()");
    }
    if ((flags & PyBUF_F_CONTIGUOUS) == PyBUF_F_CONTIGUOUS && type->rank > 1) {
      raise(PyExc_BufferError, "tensors are row-major");
    }
    auto* object = reinterpret_cast<PyObject*>(self);
    char* data = as_eager(object)->buffer.data();
    check(PyBuffer_FillInfo(view, object, data, type->bytes, 1, PyBUF_SIMPLE) == 0);
    if (flags & PyBUF_FORMAT) view->format = type->dtype->format;
    if (flags & PyBUF_ND) {
      view->itemsize = type->dtype->size;
      view->ndim = type->rank;
      view->shape = type->extents;
    }
    if ((flags & PyBUF_STRIDES) == PyBUF_STRIDES) view->strides = type->extents + type->rank;
  });
}

// A symbolic tensor may learn more of its shape. An eager one's type describes its memory.
int tensor_set_type(Tensor* self, PyObject* type, void*) {
  return guarded([&] {
    if (!type || is_eager(reinterpret_cast<PyObject*>(self))) {
      raise(PyExc_AttributeError, "the type of this tensor cannot change");
    }
    Py_SETREF(self->type, reinterpret_cast<TensorType*>(Py_NewRef(as_type(type))));
  });
}

PyObject* tensor_type(Tensor* self, void*) { return Py_NewRef(self->type); }
PyObject* tensor_dtype(Tensor* self, void*) { return Py_NewRef(self->type->dtype); }
PyObject* tensor_dims(Tensor* self, void*) { return Py_NewRef(self->type->dims); }

PyObject* tensor_owner(Tensor* self, void*) {
  return guarded([&] {
    if (PyObject* array = device_array(self)) return Ref::borrow(array);
    Storage* storage = bring_to_host(self)->buffer.storage();
    bool foreign = storage && storage->destroy == release_foreign;
    return foreign ? Ref::borrow(static_cast<ForeignStorage*>(storage)->view.obj) : none();
  });
}

PyObject* tensor_device(Tensor* self, void*) {
  return guarded([&] { return Ref::borrow(device_of(self)); });
}

// from_buffer(type, source, copy): a tensor of the contiguous bytes that `source` exports.
PyObject* from_buffer(PyObject*, PyObject* args) {
  return guarded([&] {
    PyObject *type_object, *source;
    int copy;
    check(PyArg_ParseTuple(args, "OOp", &type_object, &source, &copy));
    TensorType* type = as_type(type_object);
    auto storage = std::make_unique<ForeignStorage>();
    check(PyObject_GetBuffer(source, &storage->view, PyBUF_SIMPLE) == 0);
    storage->destroy = release_foreign;
    Py_buffer view = storage->view;
    Buffer shared(storage.release(), static_cast<char*>(view.buf));
    if (view.len != type->bytes) raise(PyExc_ValueError, "the buffer's size does not fit the type");
    if (!copy && view.buf) return make_tensor(type, std::move(shared));
    Buffer own = allocate(view.len);
    if (view.len) std::memcpy(own.data(), shared.data(), view.len);
    return make_tensor(type, std::move(own));
  });
}

PyObject* has_buffer(PyObject*, PyObject* object) {
  return PyBool_FromLong(PyObject_CheckBuffer(object));
}

// What a variable is to hold, when it is new or one of the two values is not in host memory.
Buffer buffer_for(Variable* variable, Tensor* source) {
  const Context& now = context();
  Ref old = Ref::borrow(variable->value);
  if (old && device_array(source) && old.as<Tensor>()->buffer.storage() == source->buffer.storage())
    return source->buffer;
  // A variable never holds the result of a call that may yet fail, and does not change behind one.
  confirm(source);
  if (old) confirm(old.as<Tensor>());
  PyObject* home = device_of(old ? old.as<Tensor>() : source);
  Ref moved = transfer(source, home);
  if (!is_pending(moved.as<Tensor>())) return moved.as<Tensor>()->buffer;
  // If the op that makes the new value fails, the variable keeps its old one.
  bool queues = now.queue && is_open(now.queue) && old && old.as<Tensor>()->type == source->type;
  return queues ? enqueue_choice(now.queue, source, old.as<Tensor>())
                : as_eager(moved.get())->buffer;
}

PyObject* variable_new(PyTypeObject* cls, PyObject*, PyObject*) {
  PyObject* self = cls->tp_alloc(cls, 0);
  if (self) reinterpret_cast<Variable*>(self)->serial = next_serial++;
  return self;
}

void variable_dealloc(Variable* self) {
  Py_XDECREF(self->value);
  free_object(reinterpret_cast<PyObject*>(self));
}

PyObject* variable_get(Variable* self, void*) {
  return Py_NewRef(self->value ? reinterpret_cast<PyObject*>(self->value) : Py_None);
}

int variable_set(Variable* self, PyObject* tensor, void*) {
  return guarded([&] { assign(self, tensor ? tensor : Py_None); });
}

void add_tensor(PyObject* module) {
  static PyMemberDef members[] = {
      {"serial", T_ULONGLONG, offsetof(Tensor, serial), READONLY,
       "The number by which tapes know the tensor."},
      {"__weaklistoffset__", T_PYSSIZET, offsetof(Tensor, weak_references), READONLY, nullptr},
      {"__dictoffset__", T_PYSSIZET, offsetof(Tensor, attributes), READONLY, nullptr},
      {}};
  static PyGetSetDef properties[] = {
      {"type", reinterpret_cast<getter>(tensor_type), reinterpret_cast<setter>(tensor_set_type),
       "The dtype and the shape, as one object.", nullptr},
      {"dtype", reinterpret_cast<getter>(tensor_dtype), nullptr, "The type of the elements.",
       nullptr},
      {"dims", reinterpret_cast<getter>(tensor_dims), nullptr,
       "The sizes as a tuple, or None for an unknown rank.", nullptr},
      {"__dict__", tensor_attributes, nullptr, nullptr, nullptr},
      {"_device", reinterpret_cast<getter>(tensor_device), nullptr, nullptr, nullptr},
      {"_owner", reinterpret_cast<getter>(tensor_owner), nullptr, nullptr, nullptr},
      {}};
  PyType_Slot slots[] = {{Py_tp_new, slot(tensor_new)},
                         {Py_tp_dealloc, slot(tensor_dealloc)},
                         {Py_tp_traverse, slot(tensor_traverse)},
                         {Py_tp_setattro, slot(tensor_set_attribute)},
                         {Py_bf_getbuffer, slot(tensor_get_buffer)},
                         {Py_tp_members, members},
                         {Py_tp_getset, properties},
                         {}};
  tensor_class = add_type(module, "tapeflow.Tensor", sizeof(Tensor),
                          Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots);
}

void add_variable(PyObject* module) {
  static PyMemberDef members[] = {
      {"serial", T_ULONGLONG, offsetof(Variable, serial), READONLY, nullptr},
      {"_trainable", T_BOOL, offsetof(Variable, trainable), 0, nullptr},
      {}};
  static PyGetSetDef properties[] = {{"_value", reinterpret_cast<getter>(variable_get),
                                      reinterpret_cast<setter>(variable_set), nullptr, nullptr},
                                     {}};
  PyType_Slot slots[] = {{Py_tp_new, slot(variable_new)},
                         {Py_tp_dealloc, slot(variable_dealloc)},
                         {Py_tp_members, members},
                         {Py_tp_getset, properties},
                         {}};
  variable_class = add_type(module, "tapeflow._src._native.VariableBase", sizeof(Variable),
                            Py_TPFLAGS_BASETYPE, slots);
}

Extension extension([](PyObject* module) {
  add_tensor(module);
  add_variable(module);
  static PyMethodDef functions[] = {{"from_buffer", from_buffer, METH_VARARGS, nullptr},
                                    {"has_buffer", has_buffer, METH_O, nullptr},
                                    {}};
  check(PyModule_AddFunctions(module, functions) == 0);
});

}  // namespace

Ref make_tensor(TensorType* type, Buffer buffer) {
  return new_tensor(tensor_class, type, std::move(buffer));
}

uint64_t serial_of(PyObject* object) {
  if (PyObject_TypeCheck(object, tensor_class)) return reinterpret_cast<Tensor*>(object)->serial;
  if (is_variable(object)) return reinterpret_cast<Variable*>(object)->serial;
  PyErr_Format(PyExc_TypeError, "expected a tensor or a variable, got a %s",
               Py_TYPE(object)->tp_name);
  throw PythonError{};
}

Ref value_of(PyObject* object) {
  if (!is_variable(object)) return Ref::borrow(object);
  Tensor* value = reinterpret_cast<Variable*>(object)->value;
  return value ? Ref::borrow(value) : none();
}

void reject(PyObject* object) {
  call_python(hooks.reject, object);
  raise(PyExc_TypeError, "expected an eager tensor");
}

Tensor* bring_to_host(Tensor* tensor) {
  if (is_pending(tensor)) settle(tensor);
  return device_array(tensor) ? host_copy(tensor) : tensor;
}

void assign(Variable* variable, PyObject* tensor) {
  Tensor* source = as_tensor(tensor);
  bool plain = source->buffer.data() && variable->value && variable->value->buffer.data();
  Ref value = make_tensor(source->type, plain ? source->buffer : buffer_for(variable, source));
  value.as<Tensor>()->serial = variable->serial;
  Py_XSETREF(variable->value, reinterpret_cast<Tensor*>(value.release()));
}

}  // namespace tapeflow
