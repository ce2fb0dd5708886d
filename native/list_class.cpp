// Changing the class of a Python list in place, which `__class__ = ...` refuses for built-in types.
// AutoGraph needs it: every name for a list must see that a traced loop has appended to it.
#include "python.h"

namespace tapeflow {
namespace {

// A class whose instances differ from a list's in their methods alone.
bool is_laid_out_as_list(PyTypeObject* cls) {
  return PyType_IsSubtype(cls, &PyList_Type) && cls->tp_basicsize == PyList_Type.tp_basicsize &&
         cls->tp_dictoffset == 0 && cls->tp_weaklistoffset == 0;
}

// set_list_class(items, cls)
PyObject* set_list_class(PyObject*, PyObject* args) {
  return guarded([&] {
    PyObject* items;
    PyTypeObject* cls;
    check(PyArg_ParseTuple(args, "O!O!", &PyList_Type, &items, &PyType_Type, &cls));
    PyTypeObject* old = Py_TYPE(items);
    if (!is_laid_out_as_list(cls) || !is_laid_out_as_list(old)) {
      raise(PyExc_TypeError, "both classes must be lists with no attributes");
    }
    // An instance owns a reference to its class, unless that is a built-in one.
    if (cls != &PyList_Type) Py_INCREF(cls);
    Py_SET_TYPE(items, cls);
    if (old != &PyList_Type) Py_DECREF(old);
    return none();
  });
}

Extension extension([](PyObject* module) {
  static PyMethodDef functions[] = {{"set_list_class", set_list_class, METH_VARARGS, nullptr}, {}};
  check(PyModule_AddFunctions(module, functions) == 0);
});

}  // namespace
}  // namespace tapeflow
