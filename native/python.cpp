#include "python.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace tapeflow {

Ref to_tuple(const Refs& items) {
  Ref tuple = Ref::steal(PyTuple_New(items.size()));
  for (size_t i = 0; i < items.size(); ++i) {
    PyTuple_SET_ITEM(tuple.get(), i, Py_NewRef(items[i] ? items[i].get() : Py_None));
  }
  return tuple;
}

Ref call_with(PyObject* callable, const Refs& arguments) {
  Ref tuple = to_tuple(arguments);
  return Ref::steal(or_park([&] { return PyObject_CallObject(callable, tuple.get()); }));
}

Refs to_refs(PyObject* sequence) {
  Ref fast = Ref::steal(PySequence_Fast(sequence, "expected a sequence"));
  Refs items(PySequence_Fast_GET_SIZE(fast.get()));
  for (size_t i = 0; i < items.size(); ++i) {
    items[i] = Ref::borrow(PySequence_Fast_GET_ITEM(fast.get(), i));
  }
  return items;
}

int64_t to_int(PyObject* number) {
  int64_t value = PyLong_AsLongLong(number);
  check(value != -1 || !PyErr_Occurred());
  return value;
}

template <class Vector>
Vector to_ints(PyObject* sequence) {
  if (PyBytes_CheckExact(sequence)) {
    Vector values(PyBytes_GET_SIZE(sequence) / sizeof(int64_t));
    std::copy_n(PyBytes_AS_STRING(sequence), values.size() * sizeof(int64_t),
                reinterpret_cast<char*>(values.data()));
    return values;
  }
  Items items(sequence);
  Vector values(items.size());
  std::transform(items.begin(), items.end(), values.begin(), to_int);
  return values;
}

template std::vector<int64_t> to_ints(PyObject*);
template SmallVector<int64_t> to_ints(PyObject*);

static void set_error(const char* kind, const char* message) {
  PyObject* errors = PyImport_ImportModule("tapeflow._src.util.errors");
  if (!errors) return;
  if (PyObject* type = PyObject_GetAttrString(errors, kind)) {
    PyErr_SetString(type, message);
    Py_DECREF(type);
  }
  Py_DECREF(errors);
}

void translate_exception() {
  try {
    throw;
  } catch (const PythonError&) {
  } catch (const Failure& failure) {
    set_error(failure.kind, failure.message.c_str());
  } catch (const std::bad_alloc&) {
    set_error("ResourceExhaustedError", "out of memory");
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  } catch (...) {
    park();
  }
}

PyTypeObject* add_type(PyObject* module, const char* name, size_t size, unsigned long flags,
                       PyType_Slot* slots) {
  PyType_Spec spec = {name, static_cast<int>(size), 0,
                      static_cast<unsigned>(flags | Py_TPFLAGS_DEFAULT), slots};
  Ref type = Ref::steal(PyType_FromSpec(&spec));
  check(PyModule_AddObjectRef(module, std::strrchr(name, '.') + 1, type.get()) == 0);
  return reinterpret_cast<PyTypeObject*>(type.release());
}

std::vector<Extension::Install>& Extension::all() {
  static std::vector<Install> installs;
  return installs;
}

}  // namespace tapeflow

PyMODINIT_FUNC PyInit__native() {
  using namespace tapeflow;
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT,
                                   "tapeflow._src._native",
                                   nullptr,
                                   -1,
                                   nullptr,
                                   nullptr,
                                   nullptr,
                                   nullptr,
                                   nullptr};
  return guarded([] {
    Ref module = Ref::steal(PyModule_Create(&definition));
    for (Extension::Install install : Extension::all()) install(module.get());
    return module;
  });
}
