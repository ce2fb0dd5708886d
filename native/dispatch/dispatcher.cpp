// The eager dispatch cache: a callable that maps the signature of its arguments to an executable.
#include <algorithm>
#include <bitset>

#include "dispatch/arguments.h"
#include "dispatch/cache_entries.h"
#include "dispatch/executable.h"
#include "dispatch/templates.h"

namespace tapeflow {
namespace {

constexpr Py_ssize_t kSignatureLimit = 1024;  // As in dispatch/cache_entries.py.

struct Dispatcher {
  PyObject_HEAD vectorcallfunc vectorcall;
  PyObject* staged;  // Called instead inside a trace.
  PyObject* roles;   // Bytes: the role of each position. The last one also serves all others.
  PyObject* keyword_roles;  // A dict from name to role.
  PyObject* cache;          // A dict from signature to an Entry of dispatch/cache_entries.py.
  PyObject* templates;      // A dict from a family's signature to a list of templates of entries.
  PyObject* methods;        // A dict from an instance's address to its own dispatcher, or null.
  PyObject* dict;
  Py_ssize_t calls;
  bool bypass;   // Always call `staged`.
  bool borrows;  // The cache is another dispatcher's, and a miss calls `staged`.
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

// substitute(replace, values, names, with_sizes): the arguments of a call, with each input
// replaced, and optionally each static size.
PyObject* dispatcher_substitute(Dispatcher* self, PyObject* args) {
  return guarded([&] {
    PyObject *replace, *values, *names;
    int with_sizes;
    check(PyArg_ParseTuple(args, "OO!O!p", &replace, &PyTuple_Type, &values, &PyTuple_Type, &names,
                           &with_sizes));
    Refs rebuilt, sizes;
    Walker walker(replace, with_sizes ? &sizes : nullptr);
    walk_call(self, walker, PySequence_Fast_ITEMS(values),
              PyTuple_GET_SIZE(values) - PyTuple_GET_SIZE(names), names, &rebuilt);
    return to_tuple(rebuilt);
  });
}

// The signature of a call's family, and a tuple of its sizes.
std::pair<Ref, Ref> family_of(Dispatcher* self, PyObject* const* args, Py_ssize_t count,
                              PyObject* names) {
  Refs sizes;
  Walker walker(nullptr, &sizes);
  walk_call(self, walker, args, count, names, nullptr);
  return {walker.signature(), to_tuple(sizes)};
}

// family(values, names)
PyObject* dispatcher_family(Dispatcher* self, PyObject* args) {
  return guarded([&] {
    PyObject *values, *names;
    check(PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &values, &PyTuple_Type, &names));
    auto [signature, sizes] = family_of(self, PySequence_Fast_ITEMS(values),
                                        PyTuple_GET_SIZE(values) - PyTuple_GET_SIZE(names), names);
    return to_tuple({signature, sizes});
  });
}

// Like `remember` in util/cache.py, but one entry at a time, so that no call pays for many.
void remember(PyObject* cache, PyObject* signature, PyObject* entry) {
  PyObject* oldest;
  Py_ssize_t position = 0;
  if (PyDict_GET_SIZE(cache) >= kSignatureLimit &&
      PyDict_Next(cache, &position, &oldest, nullptr)) {
    check(PyDict_DelItem(cache, Ref::borrow(oldest).get()) == 0);
  }
  check(PyDict_SetItem(cache, signature, entry) == 0);
}

// Whether these sizes came to these templates a short while ago. It may say yes by chance.
bool is_repeat(PyObject* templates, PyObject* sizes) {
  static std::bitset<1 << 15> seen;
  static size_t count = 0;
  size_t bit = (PyObject_Hash(sizes) ^ reinterpret_cast<uintptr_t>(templates) / 16) % seen.size();
  if (seen[bit]) return true;
  if (++count % (seen.size() / 8) == 0) seen.reset();
  seen.set(bit);
  return false;
}

bool is_op(Dispatcher* self) { return Py_TYPE(self)->tp_base == &PyBaseObject_Type; }

struct Made {
  Ref entry;
  bool keep = false;
};

// The entry for a new signature, if a template of its family gives one. Keeping that of a plain op
// costs more than making it, in fresh memory and in the collector's time, and many sizes never come
// again.
Made from_family(Dispatcher* self, PyObject* const* args, Py_ssize_t count, PyObject* names) {
  if (PyDict_GET_SIZE(self->templates) == 0) return {};
  auto [family, sizes] = family_of(self, args, count, names);
  Ref templates = Ref::borrow(PyDict_GetItemWithError(self->templates, family.get()));
  check(!PyErr_Occurred());
  Ref entry = first_fit(templates.get(), sizes.get());
  if (!entry || entry.get() == Py_None) return {};
  return {entry, !is_op(self) || context().recorders || is_repeat(templates.get(), sizes.get())};
}

// Runs an entry, and keeps it after all if Python had to compile it for these very sizes.
Ref run_once(Dispatcher* self, PyObject* signature, PyObject* entry, Refs inputs) {
  Ref result = run_entry(entry, std::move(inputs));
  if (executable_of(entry)->graph) remember(self->cache, signature, entry);
  return result;
}

PyObject* dispatch(PyObject* callable, PyObject* const* args, size_t flagged_count,
                   PyObject* names) {
  auto* self = reinterpret_cast<Dispatcher*>(callable);
  ++self->calls;
  if (context().trace || self->bypass)
    return PyObject_Vectorcall(self->staged, args, flagged_count, names);
  return guarded([&] {
    Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
    Walker walker;
    walk_call(self, walker, args, count, names, nullptr);
    Ref signature = walker.signature();
    Ref entry = Ref::borrow(PyDict_GetItemWithError(self->cache, signature.get()));
    if (!entry) {
      check(!PyErr_Occurred());
      Made made = from_family(self, args, count, names);
      entry = std::move(made.entry);
      if (made.keep) {
        remember(self->cache, signature.get(), entry.get());
      } else if (entry) {
        return run_once(self, signature.get(), entry.get(), std::move(walker.inputs));
      }
    }
    if (!entry) {
      if (self->borrows) {
        return Ref::steal(PyObject_Vectorcall(self->staged, args, flagged_count, names));
      }
      Ref keywords = names ? Ref::borrow(names) : to_tuple({});
      Refs values(count + PyTuple_GET_SIZE(keywords.get()));
      for (size_t i = 0; i < values.size(); ++i) values[i] = Ref::borrow(args[i]);
      Ref miss = Ref::steal(PyObject_GetAttrString(callable, "_miss"));
      entry = call_python(miss.get(), signature.get(), to_tuple(values).get(), keywords.get());
    }
    return run_entry(entry.get(), std::move(walker.inputs));
  });
}

// Dispatcher(staged, roles, keyword_roles[, a dispatcher whose cache to borrow])
PyObject* dispatcher_new(PyTypeObject* cls, PyObject* args, PyObject*) {
  return guarded([&] {
    PyObject *staged, *roles, *keyword_roles, *borrowed = nullptr;
    check(PyArg_ParseTuple(args, "OSO!|O!", &staged, &roles, &PyDict_Type, &keyword_roles, cls,
                           &borrowed));
    if (PyBytes_GET_SIZE(roles) == 0) raise(PyExc_ValueError, "roles must not be empty");
    auto* lender = reinterpret_cast<Dispatcher*>(borrowed);
    Ref cache = lender ? Ref::borrow(lender->cache) : Ref::steal(PyDict_New());
    Ref templates = lender ? Ref::borrow(lender->templates) : Ref::steal(PyDict_New());
    Ref result = Ref::steal(cls->tp_alloc(cls, 0));
    auto* self = result.as<Dispatcher>();
    self->vectorcall = dispatch;
    self->staged = Py_NewRef(staged);
    self->roles = Py_NewRef(roles);
    self->keyword_roles = Py_NewRef(keyword_roles);
    self->cache = cache.release();
    self->templates = templates.release();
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

// An op passes for the function that it wraps, as libraries that store functions by name require.
PyObject* dispatcher_class(PyObject* self, void*) {
  auto* dispatcher = reinterpret_cast<Dispatcher*>(self);
  bool wraps = is_op(dispatcher) && dispatcher->dict &&
               PyDict_GetItemString(dispatcher->dict, "__wrapped__");
  return Py_NewRef(wraps ? &PyFunction_Type : Py_TYPE(self));
}

// `name` is that of an attribute which every function has.
PyObject* function_attribute(PyObject* self, void* name) {
  return guarded([&] {
    if (Ref::steal(dispatcher_class(self, nullptr)).as<PyTypeObject>() != &PyFunction_Type) {
      raise(PyExc_AttributeError, static_cast<const char*>(name));
    }
    Ref function = Ref::steal(PyObject_GetAttrString(self, "__wrapped__"));
    return Ref::steal(PyObject_GetAttrString(function.get(), static_cast<const char*>(name)));
  });
}

PyGetSetDef like_function(const char* name) {
  return {name, function_attribute, nullptr, nullptr, const_cast<char*>(name)};
}

int dispatcher_traverse(Dispatcher* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  for (PyObject* field : {self->staged, self->cache, self->templates, self->methods, self->dict})
    Py_VISIT(field);
  return 0;
}

void dispatcher_dealloc(Dispatcher* self) {
  PyObject_GC_UnTrack(self);
  for (PyObject* field : {self->staged, self->roles, self->keyword_roles, self->cache,
                          self->templates, self->methods, self->dict}) {
    Py_XDECREF(field);
  }
  free_object(reinterpret_cast<PyObject*>(self));
}

Extension extension([](PyObject* module) {
  static PyMemberDef members[] = {
      {"staged", T_OBJECT, offsetof(Dispatcher, staged), READONLY, nullptr},
      {"cache", T_OBJECT, offsetof(Dispatcher, cache), READONLY, nullptr},
      {"templates", T_OBJECT, offsetof(Dispatcher, templates), READONLY, nullptr},
      {"_methods", T_OBJECT, offsetof(Dispatcher, methods), 0, nullptr},
      {"calls", T_PYSSIZET, offsetof(Dispatcher, calls), READONLY, nullptr},
      {"bypass", T_BOOL, offsetof(Dispatcher, bypass), 0, nullptr},
      {"__dictoffset__", T_PYSSIZET, offsetof(Dispatcher, dict), READONLY, nullptr},
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Dispatcher, vectorcall), READONLY, nullptr},
      {}};
  static PyGetSetDef properties[] = {
      {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, nullptr, nullptr},
      {"__class__", dispatcher_class, nullptr, nullptr, nullptr},
      like_function("__code__"),
      like_function("__globals__"),
      like_function("__closure__"),
      like_function("__defaults__"),
      like_function("__kwdefaults__"),
      {}};
  static PyMethodDef methods[] = {
      {"substitute", reinterpret_cast<PyCFunction>(slot(dispatcher_substitute)), METH_VARARGS,
       nullptr},
      {"family", reinterpret_cast<PyCFunction>(slot(dispatcher_family)), METH_VARARGS, nullptr},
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
  add_type(module, "tapeflow._src._native.Dispatcher", sizeof(Dispatcher), flags, slots);
});

}  // namespace
}  // namespace tapeflow
