// Tensors of arrays, Python numbers and nested lists of those, made without running Python.
// Whatever needs a decision or an error message is left to ir/arrays.py, which these rules must
// agree with.
#include <algorithm>
#include <limits>

#include "dispatch/arguments.h"
#include "hooks.h"

namespace tapeflow {
namespace {

constexpr int kMaxRank = 32;

// Converts a number, unless T is of an earlier kind or has no room for it.
template <class T>
bool read_number(PyObject* number, T& out) {
  if (PyLong_CheckExact(number)) {
    int overflow;
    int64_t value = PyLong_AsLongLongAndOverflow(number, &overflow);
    // Among floats, NumPy rounds an integer to a double first. Up to here, that changes nothing.
    constexpr int64_t exact = int64_t(1) << std::numeric_limits<double>::digits;
    out = T(value);
    if constexpr (std::is_integral_v<T>) return !overflow && out == value;
    return !overflow && -exact <= value && value <= exact;
  }
  if constexpr (std::is_floating_point_v<T>) {
    if (!PyFloat_CheckExact(number)) return false;
    out = T(PyFloat_AS_DOUBLE(number));
    return true;
  }
  return false;
}

// The shape of a value, judging by the first item at each depth. Reading checks all the others.
struct Outline {
  explicit Outline(PyObject* value) : first(value) {
    while (is_sequence(first) && PySequence_Fast_GET_SIZE(first) && rank < kMaxRank) {
      extents[rank++] = PySequence_Fast_GET_SIZE(first);
      first = PySequence_Fast_GET_ITEM(first, 0);
    }
  }

  template <class T>
  bool read(PyObject* value, int axis, T*& out) const {
    if (axis == rank) return read_number(value, *out++);
    if (!is_sequence(value) || PySequence_Fast_GET_SIZE(value) != extents[axis]) return false;
    PyObject** items = PySequence_Fast_ITEMS(value);
    return std::all_of(items, items + extents[axis],
                       [&](PyObject* item) { return read(item, axis + 1, out); });
  }

  Ref type(PyObject* dtype) const {
    auto* type_class = reinterpret_cast<PyObject*>(Py_TYPE(hooks.float_type));
    Ref dims = Ref::steal(PyTuple_New(rank));
    for (int i = 0; i < rank; ++i) {
      PyTuple_SET_ITEM(dims.get(), i, Ref::steal(PyLong_FromSsize_t(extents[i])).release());
    }
    return call_python(type_class, dtype, dims.get());
  }

  PyObject* first;
  int rank = 0;
  Py_ssize_t extents[kMaxRank];
};

template <class T>
Ref read_as(PyObject* value, const Outline& outline, PyObject* dtype) {
  Ref type = outline.type(dtype);
  Buffer buffer = allocate(type.as<TensorType>()->bytes);
  T* out = reinterpret_cast<T*>(buffer.data());
  if (!outline.read(value, 0, out)) return none();
  return make_tensor(type.as<TensorType>(), std::move(buffer));
}

// from_numbers(value, dtype): an eager tensor, or None. A dtype of None stands for the default.
PyObject* from_numbers(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return guarded([&] {
    if (count != 2) raise(PyExc_TypeError, "expected a value and a dtype");
    PyObject *value = args[0], *dtype = args[1];
    if (Ref tensor = array_tensor(value, dtype)) return tensor;
    Outline outline(value);
    bool is_float = PyFloat_CheckExact(outline.first);
    if (!is_float && !PyLong_CheckExact(outline.first)) return none();
    if (dtype == Py_None) dtype = is_float ? hooks.float32 : hooks.int32;
    if (dtype == hooks.float32) return read_as<float>(value, outline, dtype);
    if (dtype == hooks.float64) return read_as<double>(value, outline, dtype);
    if (dtype == hooks.int32) return read_as<int32_t>(value, outline, dtype);
    return dtype == hooks.int64 ? read_as<int64_t>(value, outline, dtype) : none();
  });
}

Extension extension([](PyObject* module) {
  static PyMethodDef functions[] = {
      {"from_numbers", reinterpret_cast<PyCFunction>(slot(from_numbers)), METH_FASTCALL, nullptr},
      {}};
  check(PyModule_AddFunctions(module, functions) == 0);
});

}  // namespace
}  // namespace tapeflow
