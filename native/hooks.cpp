#include "hooks.h"

namespace tapeflow {

Hooks hooks;

namespace {

constexpr std::pair<const char*, PyObject * Hooks::*> kFields[] = {
    {"compile", &Hooks::compile},
    {"run_on_device", &Hooks::run_on_device},
    {"transact_on_device", &Hooks::transact_on_device},
    {"call_in_trace", &Hooks::call_in_trace},
    {"run_dynamic", &Hooks::run_dynamic},
    {"run_with_barriers", &Hooks::run_with_barriers},
    {"describe", &Hooks::describe},
    {"reject", &Hooks::reject},
    {"prepare_recording", &Hooks::prepare_recording},
    {"derive_backward", &Hooks::derive_backward},
    {"links_of", &Hooks::links_of},
    {"is_identity", &Hooks::is_identity},
    {"accumulate", &Hooks::accumulate},
    {"slices_of", &Hooks::slices_of},
    {"sum_rows", &Hooks::sum_rows},
    {"origin_here", &Hooks::origin_here},
    {"name_call_site", &Hooks::name_call_site},
    {"graph_of_instance", &Hooks::graph_of_instance},
    {"cpu", &Hooks::cpu},
    {"unknown", &Hooks::unknown},
    {"float32", &Hooks::float32},
    {"float64", &Hooks::float64},
    {"int32", &Hooks::int32},
    {"int64", &Hooks::int64},
    {"float_type", &Hooks::float_type},
    {"int_type", &Hooks::int_type},
    {"array_class", &Hooks::array_class},
    {"scalar_class", &Hooks::scalar_class},
    {"array_dtypes", &Hooks::array_dtypes},
    {"composite_types", &Hooks::composite_types},
    {"package_folder", &Hooks::package_folder},
    {"symbolic_size", &Hooks::symbolic_size},
};
static_assert(std::size(kFields) * sizeof(PyObject*) == sizeof(Hooks), "a field is not listed");

PyObject* installed = Py_None;

// Hooks that are replaced stay alive, since another thread may be in the middle of one.
PyObject* set_hooks(PyObject*, PyObject* source) {
  return guarded([&] {
    Hooks read;
    for (auto [name, field] : kFields) {
      read.*field = Ref::steal(PyObject_GetAttrString(source, name)).release();
    }
    hooks = read;
    installed = Py_NewRef(source);
    return none();
  });
}

PyObject* current_hooks(PyObject*, PyObject*) { return Py_NewRef(installed); }

Extension extension([](PyObject* module) {
  for (auto [name, field] : kFields) hooks.*field = Py_None;
  static PyMethodDef functions[] = {{"set_hooks", set_hooks, METH_O, nullptr},
                                    {"current_hooks", current_hooks, METH_NOARGS, nullptr},
                                    {}};
  check(PyModule_AddFunctions(module, functions) == 0);
});

}  // namespace
}  // namespace tapeflow
