// The eager dispatch cache: a callable that maps the signature of its arguments to a routine.
#include <algorithm>
#include <cstring>

#include "routine.h"
#include "rows.h"

namespace tapeflow {
namespace {

constexpr int kMaxDepth = 100;

// How a parameter's value is treated. Mirrored by `Role` in dispatch/dispatcher.py.
enum Role : char {
  kStatic,    // Part of the signature, by value.
  kOperand,   // Anything that converts to one tensor: an input of the routine.
  kOperands,  // A sequence of operands.
  kNest,    // An argument of tf.function: tensors and arrays in it are inputs, the rest is static.
  kLeaves,  // A nest in which every leaf is an operand.
  kInstance,  // The object that a method is called on, which counts by identity.
};

struct Dispatcher {
  PyObject_HEAD vectorcallfunc vectorcall;
  PyObject* staged;  // Called instead inside a trace.
  PyObject* roles;   // Bytes: the role of each position. The last one also serves all others.
  PyObject* keyword_roles;  // A dict from name to role.
  PyObject* cache;          // A dict from signature to (routine, captures, writes, template).
  PyObject* methods;        // A dict from an instance's address to its own dispatcher, or null.
  PyObject* dict;
  Py_ssize_t calls;
  bool bypass;   // Always call `staged`.
  bool borrows;  // The cache is another dispatcher's, and a miss calls `staged`.
};

template <class T>
Ref scalar_tensor(const char* type_hook, T value) {
  static TensorType* type = as_type(Py_NewRef(hook(type_hook)));
  Buffer buffer = allocate(sizeof value);
  std::memcpy(buffer.data(), &value, sizeof value);
  return make_tensor(type, std::move(buffer));
}

bool is_sequence(PyObject* object) {
  return PyTuple_CheckExact(object) || PyList_CheckExact(object);
}

bool holds_tensor(PyObject* object, int depth) {
  if (!is_sequence(object) || depth > kMaxDepth) {
    return PyObject_TypeCheck(object, tensor_class) || is_variable(object);
  }
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i) {
    if (holds_tensor(PySequence_Fast_GET_ITEM(object, i), depth + 1)) return true;
  }
  return false;
}

// A copy of a row-major NumPy array of a common dtype. Empty for any other object.
Ref array_tensor(PyObject* object) {
  static PyObject *array_class = Py_NewRef(hook("array_class")),
                  *dtypes = Py_NewRef(hook("array_dtypes")),
                  *type_class = Py_NewRef(Py_TYPE(hook("float_type"))),
                  *dtype_name = PyUnicode_InternFromString("dtype"),
                  *shape_name = PyUnicode_InternFromString("shape");
  if (reinterpret_cast<PyObject*>(Py_TYPE(object)) != array_class) return Ref();
  PyObject* dtype = PyDict_GetItem(dtypes, Ref::steal(PyObject_GetAttr(object, dtype_name)).get());
  if (!dtype) return Ref();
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

bool is_named_tuple(PyObject* object) {
  return PyTuple_Check(object) && Py_TYPE(object)->tp_dictoffset == 0 &&
         PyObject_HasAttrString(object, "_fields");
}

// Whether the object equals only itself. Its address may then stand for it, because Python drops
// the cache entry when it dies.
bool counts_by_identity(PyObject* object) {
  PyTypeObject* type = Py_TYPE(object);
  return type->tp_richcompare == PyBaseObject_Type.tp_richcompare && type->tp_weaklistoffset &&
         PySet_Contains(hook("composite_types"), reinterpret_cast<PyObject*>(type)) == 0;
}

// Walks the arguments of a call, and collects their signature and the routine's inputs. Given
// `replace`, it also rebuilds them with replace(tensor, original) in place of each input.
class Walker {
 public:
  explicit Walker(PyObject* replace = nullptr) : replace_(replace) { inputs.reserve(4); }

  Ref walk(PyObject* object, Role role, int depth = 0) {
    if (depth > kMaxDepth) raise(PyExc_ValueError, "arguments are nested more than 100 deep");
    if (role == kInstance) return leaf('w', object, object);
    bool takes_values = role == kOperand || role == kOperands || role == kLeaves;
    if (is_eager(object) && role != kStatic) return input('T', Ref::borrow(object), object);
    if (PyFloat_CheckExact(object)) {
      double value = PyFloat_AS_DOUBLE(object);
      return takes_values ? input('F', scalar_tensor("float_type", value), object)
                          : leaf('f', value, object);
    }
    if (PyLong_CheckExact(object)) {
      int overflow;
      int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
      if (overflow) return describe(object, role);
      if (!takes_values) return leaf('i', value, object);
      return input(value == int32_t(value) ? 'I' : 'L', scalar_tensor("int_type", value), object);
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
    if (PySlice_Check(object)) {
      auto* slice = reinterpret_cast<PySliceObject*>(object);
      for (PyObject* part : {slice->start, slice->stop, slice->step})
        walk(part, kStatic, depth + 1);
      return leaf('s', char(), object);
    }
    if (Ref tensor = role == kStatic ? Ref() : array_tensor(object)) {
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
    leaf(tag, tensor.as<Tensor>()->type->id, original);
    return replace_ ? call_python(replace_, tensor.get(), original) : Ref();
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
    Ref answer = call_python(hook("describe"), object, Ref::steal(PyLong_FromLong(role)).get());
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
  std::string bytes_;
  Refs tokens_;
};

Role role_at(Dispatcher* self, Py_ssize_t position) {
  return Role(
      PyBytes_AS_STRING(self->roles)[std::min(position, PyBytes_GET_SIZE(self->roles) - 1)]);
}

Role role_named(Dispatcher* self, PyObject* name) {
  PyObject* role = PyDict_GetItem(self->keyword_roles, name);
  return role ? Role(to_int(role)) : role_at(self, PY_SSIZE_T_MAX);
}

// Walks a vectorcall's arguments. Appends the rebuilt ones to `rebuilt`, if given.
void walk_call(Dispatcher* self, Walker& walker, PyObject* const* args, Py_ssize_t count,
               PyObject* names, Refs* rebuilt) {
  Py_ssize_t total = count + (names ? PyTuple_GET_SIZE(names) : 0);
  for (Py_ssize_t i = 0; i < total; ++i) {
    Role role = i < count ? role_at(self, i) : role_named(self, PyTuple_GET_ITEM(names, i - count));
    Ref value = walker.walk(args[i], role);
    if (rebuilt) rebuilt->push_back(std::move(value));
  }
  if (total > count) walker.token(names, names);
}

// substitute(replace, values, names): the arguments of a call, with each input replaced.
PyObject* dispatcher_substitute(Dispatcher* self, PyObject* args) {
  return guarded([&] {
    PyObject *replace, *values, *names;
    check(PyArg_ParseTuple(args, "OO!O!", &replace, &PyTuple_Type, &values, &PyTuple_Type, &names));
    Walker walker(replace);
    Refs rebuilt;
    walk_call(self, walker, PySequence_Fast_ITEMS(values),
              PyTuple_GET_SIZE(values) - PyTuple_GET_SIZE(names), names, &rebuilt);
    return to_tuple(rebuilt);
  });
}

// A template is the index of an output, None, a list, tuple, named tuple or dict of templates, or
// a function of all outputs.
Ref fill(PyObject* pattern, const Refs& outputs) {
  if (PyLong_CheckExact(pattern)) return outputs.at(to_int(pattern));
  if (pattern == Py_None) return none();
  if (PyDict_CheckExact(pattern)) {
    Ref result = Ref::steal(PyDict_New());
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(pattern, &position, &key, &value);) {
      check(PyDict_SetItem(result.get(), key, fill(value, outputs).get()) == 0);
    }
    return result;
  }
  if (!is_sequence(pattern) && !PyTuple_Check(pattern)) {
    return call_python(pattern, to_tuple(outputs).get());
  }
  Refs items = to_refs(pattern);
  for (Ref& item : items) item = fill(item.get(), outputs);
  Ref tuple = to_tuple(items);
  if (PyTuple_CheckExact(pattern)) return tuple;
  if (PyList_CheckExact(pattern)) return Ref::steal(PySequence_List(tuple.get()));
  return Ref::steal(PyTuple_Type.tp_new(Py_TYPE(pattern), to_tuple({tuple}).get(), nullptr));
}

// An entry refers weakly to the variables that were arguments. The caller keeps those alive.
Ref held(PyObject* tuple, Py_ssize_t index) {
  PyObject* item = PyTuple_GET_ITEM(tuple, index);
  return PyWeakref_CheckRef(item) ? call_python(item) : Ref::borrow(item);
}

// A write is (variable, None) for one output, or (variable, whether to add) for indices and rows.
void write_variables(PyObject* writes, const Refs& outputs) {
  std::vector<std::pair<Ref, PyObject*>> values;
  std::vector<RowUpdate> updates;
  size_t next = outputs.size();
  for (Py_ssize_t i = PyTuple_GET_SIZE(writes); i-- > 0;) {
    PyObject *write = PyTuple_GET_ITEM(writes, i), *adds = PyTuple_GET_ITEM(write, 1);
    Ref variable = held(write, 0);
    if (!is_variable(variable.get())) raise(PyExc_ReferenceError, "a variable no longer exists");
    next -= adds == Py_None ? 1 : 2;
    if (adds == Py_None) {
      values.emplace_back(std::move(variable), outputs[next].get());
    } else {
      updates.emplace_back(std::move(variable), outputs[next], outputs[next + 1], adds == Py_True);
    }
  }
  // Variables change only once nothing can fail.
  for (auto update = updates.rbegin(); update != updates.rend(); ++update) update->commit();
  for (auto& [variable, value] : values) assign(variable.as<Variable>(), value);
}

Ref run_entry(PyObject* entry, Refs inputs) {
  PyObject *captures = PyTuple_GET_ITEM(entry, 1), *writes = PyTuple_GET_ITEM(entry, 2);
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(captures); ++i) inputs.push_back(held(captures, i));
  Refs outputs = call(as_routine(PyTuple_GET_ITEM(entry, 0)), std::move(inputs));
  if (PyTuple_GET_SIZE(writes)) write_variables(writes, outputs);
  return fill(PyTuple_GET_ITEM(entry, 3), outputs);
}

PyObject* dispatch(PyObject* callable, PyObject* const* args, size_t flagged_count,
                   PyObject* names) {
  auto* self = reinterpret_cast<Dispatcher*>(callable);
  ++self->calls;
  if (context().frame || self->bypass)
    return PyObject_Vectorcall(self->staged, args, flagged_count, names);
  return guarded([&] {
    Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
    Walker walker;
    walk_call(self, walker, args, count, names, nullptr);
    Ref signature = walker.signature();
    Ref entry = Ref::borrow(PyDict_GetItemWithError(self->cache, signature.get()));
    if (!entry) {
      check(!PyErr_Occurred());
      if (self->borrows) {
        return Ref::steal(PyObject_Vectorcall(self->staged, args, flagged_count, names));
      }
      Ref keywords = names ? Ref::borrow(names) : to_tuple({});
      Refs values(count + PyTuple_GET_SIZE(keywords.get()));
      for (size_t i = 0; i < values.size(); ++i) values[i] = Ref::borrow(args[i]);
      entry =
          call_python(hook("miss"), self, signature.get(), to_tuple(values).get(), keywords.get());
    }
    return run_entry(entry.get(), std::move(walker.inputs));
  });
}

// Dispatcher(staged, roles, keyword_roles[, borrowed cache])
PyObject* dispatcher_new(PyTypeObject* cls, PyObject* args, PyObject*) {
  return guarded([&] {
    PyObject *staged, *roles, *keyword_roles, *borrowed = nullptr;
    check(PyArg_ParseTuple(args, "OSO!|O!", &staged, &roles, &PyDict_Type, &keyword_roles,
                           &PyDict_Type, &borrowed));
    if (PyBytes_GET_SIZE(roles) == 0) raise(PyExc_ValueError, "roles must not be empty");
    Ref cache = borrowed ? Ref::borrow(borrowed) : Ref::steal(PyDict_New());
    Ref result = Ref::steal(cls->tp_alloc(cls, 0));
    auto* self = result.as<Dispatcher>();
    self->vectorcall = dispatch;
    self->staged = Py_NewRef(staged);
    self->roles = Py_NewRef(roles);
    self->keyword_roles = Py_NewRef(keyword_roles);
    self->cache = cache.release();
    self->borrows = borrowed;
    return result;
  });
}

// Binds as a method, like a Python function, so that ops can be a class's operators. With
// `methods`, each instance gets a dispatcher of its own, which `_method_of` makes.
PyObject* dispatcher_get(PyObject* self, PyObject* instance, PyObject*) {
  if (!instance || instance == Py_None) return Py_NewRef(self);
  Ref methods = Ref::borrow(reinterpret_cast<Dispatcher*>(self)->methods);
  if (!methods) return PyMethod_New(self, instance);
  return guarded([&] {
    Ref address = Ref::steal(PyLong_FromVoidPtr(instance));
    Ref own = Ref::borrow(PyDict_GetItem(methods.get(), address.get()));
    if (!own) own = Ref::steal(PyObject_CallMethod(self, "_method_of", "(O)", instance));
    return Ref::steal(PyMethod_New(own.get(), instance));
  });
}

int dispatcher_traverse(Dispatcher* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  for (PyObject* field : {self->staged, self->cache, self->methods, self->dict}) Py_VISIT(field);
  return 0;
}

void dispatcher_dealloc(Dispatcher* self) {
  PyObject_GC_UnTrack(self);
  for (PyObject* field :
       {self->staged, self->roles, self->keyword_roles, self->cache, self->methods, self->dict}) {
    Py_XDECREF(field);
  }
  free_object(reinterpret_cast<PyObject*>(self));
}

Extension extension([](PyObject* module) {
  static PyMemberDef members[] = {
      {"staged", T_OBJECT, offsetof(Dispatcher, staged), READONLY, nullptr},
      {"cache", T_OBJECT, offsetof(Dispatcher, cache), READONLY, nullptr},
      {"_methods", T_OBJECT, offsetof(Dispatcher, methods), 0, nullptr},
      {"calls", T_PYSSIZET, offsetof(Dispatcher, calls), READONLY, nullptr},
      {"bypass", T_BOOL, offsetof(Dispatcher, bypass), 0, nullptr},
      {"__dictoffset__", T_PYSSIZET, offsetof(Dispatcher, dict), READONLY, nullptr},
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Dispatcher, vectorcall), READONLY, nullptr},
      {}};
  static PyGetSetDef properties[] = {
      {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, nullptr, nullptr}, {}};
  static PyMethodDef methods[] = {
      {"substitute", reinterpret_cast<PyCFunction>(slot(dispatcher_substitute)), METH_VARARGS,
       nullptr},
      {}};
  PyType_Slot slots[] = {{Py_tp_new, slot(dispatcher_new)},
                         {Py_tp_call, slot(PyVectorcall_Call)},
                         {Py_tp_descr_get, slot(dispatcher_get)},
                         {Py_tp_traverse, slot(dispatcher_traverse)},
                         {Py_tp_dealloc, slot(dispatcher_dealloc)},
                         {Py_tp_members, members},
                         {Py_tp_getset, properties},
                         {Py_tp_methods, methods},
                         {}};
  unsigned long flags = Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL |
                        Py_TPFLAGS_METHOD_DESCRIPTOR;
  add_type(module, "tapeflow._native.Dispatcher", sizeof(Dispatcher), flags, slots);
});

}  // namespace
}  // namespace tapeflow
