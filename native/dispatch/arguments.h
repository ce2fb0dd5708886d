// Reading the arguments of an eager call: their signature, and the inputs of its executable.
// All in the header, so that it is inlined into the dispatcher.
#pragma once

#include <algorithm>
#include <cstring>

#include "hooks.h"
#include "tensor/tensor.h"

namespace tapeflow {

constexpr int kMaxDepth = 100;

// How a parameter's value is treated. Mirrored by `Role` in dispatch/dispatcher.py.
enum Role : char {
  kStatic,    // Part of the signature, by value.
  kOperand,   // Anything that converts to one tensor: an input of the executable.
  kOperands,  // A sequence of operands.
  kNest,    // An argument of tf.function: tensors and arrays in it are inputs, the rest is static.
  kLeaves,  // A nest in which every leaf is an operand.
  kInstance,  // The object that a method is called on, which counts by identity.
  kSizes,     // Static, but its integers are sizes, so that one template can serve many values.
};

template <class T>
Ref scalar_tensor(PyObject* scalar_type, T value) {
  static TensorType* type = as_type(Py_NewRef(scalar_type));
  Buffer buffer = allocate(sizeof value);
  std::memcpy(buffer.data(), &value, sizeof value);
  return make_tensor(type, std::move(buffer));
}

inline bool is_sequence(PyObject* object) {
  return PyTuple_CheckExact(object) || PyList_CheckExact(object);
}

inline bool holds_tensor(PyObject* object, int depth) {
  if (!is_sequence(object) || depth > kMaxDepth) {
    return PyObject_TypeCheck(object, tensor_class) || is_variable(object);
  }
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i) {
    if (holds_tensor(PySequence_Fast_GET_ITEM(object, i), depth + 1)) return true;
  }
  return false;
}

// A copy of a NumPy scalar or row-major array of a common dtype. Empty for any other object, and
// for another dtype than one that is `wanted`.
inline Ref array_tensor(PyObject* object, PyObject* wanted = Py_None) {
  static PyObject *dtype_name = PyUnicode_InternFromString("dtype"),
                  *shape_name = PyUnicode_InternFromString("shape");
  if (reinterpret_cast<PyObject*>(Py_TYPE(object)) != hooks.array_class &&
      !PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(hooks.scalar_class))) {
    return Ref();
  }
  PyObject* dtype =
      PyDict_GetItem(hooks.array_dtypes, Ref::steal(PyObject_GetAttr(object, dtype_name)).get());
  if (!dtype || (wanted != Py_None && wanted != dtype)) return Ref();
  auto* type_class = reinterpret_cast<PyObject*>(Py_TYPE(hooks.float_type));
  Ref type = call_python(type_class, dtype, Ref::steal(PyObject_GetAttr(object, shape_name)).get());
  Buffer buffer = allocate(type.as<TensorType>()->bytes);
  Py_buffer view;
  if (PyObject_GetBuffer(object, &view, PyBUF_SIMPLE) != 0) {
    PyErr_Clear();
    return Ref();
  }
  Py_ssize_t bytes = std::min(view.len, type.as<TensorType>()->bytes);
  if (bytes) std::memcpy(buffer.data(), view.buf, bytes);
  PyBuffer_Release(&view);
  return make_tensor(type.as<TensorType>(), std::move(buffer));
}

inline bool is_named_tuple(PyObject* object) {
  return PyTuple_Check(object) && Py_TYPE(object)->tp_dictoffset == 0 &&
         PyObject_HasAttrString(object, "_fields");
}

// Whether objects of a class show their contents, as arrays, containers or tensors.
inline bool has_contents(PyTypeObject* type) {
  static PyObject* const protocols[] = {
      PyUnicode_InternFromString("__array__"), PyUnicode_InternFromString("__array_interface__"),
      PyUnicode_InternFromString("__array_struct__"), PyUnicode_InternFromString("__tf_flatten__"),
      PyUnicode_InternFromString("__tf_tensor__")};
  if (type->tp_as_buffer && type->tp_as_buffer->bf_getbuffer) return true;
  // Unlike getattr, this lookup makes no exception for a name that is missing.
  return std::any_of(std::begin(protocols), std::end(protocols),
                     [&](PyObject* name) { return _PyType_Lookup(type, name); });
}

// Whether the object equals only itself. Its address may then stand for it, because Python drops
// the cache entry when it dies.
inline bool counts_by_identity(PyObject* object) {
  PyTypeObject* type = Py_TYPE(object);
  return type->tp_richcompare == PyBaseObject_Type.tp_richcompare && type->tp_weaklistoffset &&
         !has_contents(type) &&
         PySet_Contains(hooks.composite_types, reinterpret_cast<PyObject*>(type)) == 0;
}

// Walks the arguments of a call, and collects their signature and the executable's inputs. Given
// `replace`, it also rebuilds them with replace(tensor, original) in place of each input.
//
// Given `sizes`, the signature is that of a family of calls: each size above 1 is left out of it,
// and goes into `sizes`. One that is a static argument is replaced too, by replace(size, size).
class Walker {
 public:
  explicit Walker(PyObject* replace = nullptr, Refs* sizes = nullptr)
      : replace_(replace), sizes_(sizes) {
    inputs.reserve(4);
    bytes_.reserve(64);
  }

  Ref walk(PyObject* object, Role role, int depth = 0) {
    if (depth > kMaxDepth) raise(PyExc_ValueError, "arguments are nested more than 100 deep");
    if (role == kInstance) return leaf('w', object, object);
    bool takes_values = role == kOperand || role == kOperands || role == kLeaves;
    bool is_static = role == kStatic || role == kSizes;
    if (is_eager(object) && !is_static) return input('T', Ref::borrow(object), object);
    if (PyFloat_CheckExact(object)) {
      double value = PyFloat_AS_DOUBLE(object);
      return takes_values ? input('F', scalar_tensor(hooks.float_type, value), object)
                          : leaf('f', value, object);
    }
    if (PyLong_CheckExact(object)) {
      int overflow;
      int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
      if (overflow) return describe(object, role);
      if (sizes_ && role == kSizes && value != INT64_MIN && std::abs(value) > 1) {
        return static_size(value, object);
      }
      if (!takes_values) return leaf('i', value, object);
      return input(value == int32_t(value) ? 'I' : 'L', scalar_tensor(hooks.int_type, value),
                   object);
    }
    if (is_sequence(object)) {
      if (role == kOperand && !holds_tensor(object, depth)) return describe(object, role);
      return sequence(object, role == kOperands ? kOperand : role, depth);
    }
    if (object == Py_None || object == Py_Ellipsis || PyBool_Check(object))
      return leaf('o', object, object);
    if (PyUnicode_CheckExact(object) || Py_TYPE(object)->tp_base == dtype_class)
      return token(object, object);
    if (is_variable(object)) {
      if (takes_values && value_of(object).get() != Py_None)
        return input('T', Ref::borrow(object), object);
      if (role == kNest) return leaf('v', serial_of(object), object);
    }
    if (PySlice_Check(object)) return slice(object, takes_values ? kSizes : kStatic, depth);
    if (Ref tensor = is_static ? Ref() : array_tensor(object)) {
      return input('N', std::move(tensor), object);
    }
    if (role == kNest || role == kLeaves) {
      if (PyDict_CheckExact(object)) return dictionary(object, role, depth);
      if (is_named_tuple(object)) return named_tuple(object, role, depth);
      if (role == kNest && counts_by_identity(object)) return leaf('w', object, object);
    }
    return describe(object, role);
  }

  // Adds an object that is compared by equality.
  Ref token(PyObject* key, PyObject* original) {
    tokens_.push_back(Ref::borrow(key));
    return leaf('k', char(), original);
  }

  Ref signature() {
    Ref bytes = Ref::steal(PyBytes_FromStringAndSize(bytes_.data(), bytes_.size()));
    if (tokens_.empty()) return bytes;
    tokens_.push_back(std::move(bytes));
    return to_tuple(tokens_);
  }

  Refs inputs;

 private:
  template <class T>
  Ref leaf(char tag, T value, PyObject* original) {
    bytes_.push_back(tag);
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    return replace_ ? Ref::borrow(original) : Ref();
  }

  Ref input(char tag, Ref source, PyObject* original) {
    Ref tensor = value_of(source.get());
    inputs.push_back(std::move(source));
    TensorType* type = tensor.as<Tensor>()->type;
    if (sizes_ && !type->opaque) {
      outline(tag, type);
    } else {
      leaf(tag, type->id, original);
    }
    return replace_ ? call_python(replace_, tensor.get(), original) : Ref();
  }

  // Notes a type without its sizes above 1.
  void outline(char tag, TensorType* type) {
    leaf(tag, type->dtype, nullptr);
    bytes_.push_back(char(type->rank));
    for (Py_ssize_t i = 0; i < type->rank; ++i) {
      bytes_.push_back(char(std::min<Py_ssize_t>(type->extents[i], 2)));
      if (type->extents[i] > 1) sizes_->push_back(Ref::borrow(PyTuple_GET_ITEM(type->dims, i)));
    }
  }

  Ref static_size(int64_t value, PyObject* object) {
    sizes_->push_back(Ref::steal(PyLong_FromLongLong(std::abs(value))));
    leaf('n', value < 0, object);
    return replace_ ? call_python(replace_, object, object) : Ref();
  }

  Ref slice(PyObject* object, Role bounds, int depth) {
    auto* parts = reinterpret_cast<PySliceObject*>(object);
    Ref start = walk(parts->start, bounds, depth + 1), stop = walk(parts->stop, bounds, depth + 1);
    walk(parts->step, kStatic, depth + 1);
    Ref same = leaf('s', char(), object);
    if (!replace_ || !sizes_) return same;
    return Ref::steal(PySlice_New(start.get(), stop.get(), parts->step));
  }

  Ref sequence(PyObject* object, Role role, int depth) {
    Refs items = to_refs(object);
    leaf(PyList_CheckExact(object) ? '[' : '(', items.size(), object);
    for (Ref& item : items) item = walk(item.get(), role, depth + 1);
    if (!replace_) return Ref();
    return PyList_CheckExact(object) ? Ref::steal(PySequence_List(to_tuple(items).get()))
                                     : to_tuple(items);
  }

  Ref named_tuple(PyObject* object, Role role, int depth) {
    auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    token(type, type);
    Ref items =
        sequence(Ref::steal(PyTuple_GetSlice(object, 0, PY_SSIZE_T_MAX)).get(), role, depth);
    return replace_ ? Ref::steal(PyObject_CallObject(type, items.get())) : Ref();
  }

  Ref dictionary(PyObject* object, Role role, int depth) {
    Ref copy = Ref::steal(PyDict_Copy(object));
    leaf('{', PyDict_GET_SIZE(object), object);
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(copy.get(), &position, &key, &value);) {
      token(key, key);
      Ref rebuilt = walk(value, role, depth + 1);
      if (replace_) check(PyDict_SetItem(copy.get(), key, rebuilt.get()) == 0);
    }
    return copy;
  }

  // Python decides for everything else. It answers (key, tensor, children, rebuild), where at
  // most one of `tensor` and `children` is not None.
  Ref describe(PyObject* object, Role role) {
    Ref answer = call_python(hooks.describe, object, Ref::steal(PyLong_FromLong(role)).get());
    PyObject *key, *tensor, *children, *rebuild;
    check(PyArg_ParseTuple(answer.get(), "OOOO", &key, &tensor, &children, &rebuild));
    Ref kept = token(key, object);
    if (tensor != Py_None) return input('A', Ref::borrow(as_eager(tensor)), object);
    if (children == Py_None) return kept;
    check(Py_EnterRecursiveCall(" while reading arguments") == 0);
    struct Leave {
      ~Leave() { Py_LeaveRecursiveCall(); }
    } leave;
    Ref rebuilt = walk(children, role);
    return replace_ ? call_python(rebuild, rebuilt.get()) : Ref();
  }

  PyObject* replace_;
  Refs* sizes_;
  std::basic_string<char, std::char_traits<char>, PythonAllocator<char>> bytes_;
  Refs tokens_;
};

}  // namespace tapeflow
