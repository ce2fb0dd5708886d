#include "linalg/library.h"

#include <dlfcn.h>
#include <pthread.h>

#include <cstring>
#include <mutex>

#include "python.h"

namespace tapeflow::linalg {
namespace {

constexpr int kElements = 4;
constexpr const char* kNames[kFunctions][kElements] = {{"sgeqrf", "dgeqrf", "cgeqrf", "zgeqrf"},
                                                       {"sorgqr", "dorgqr", "cungqr", "zungqr"},
                                                       {"ssyevd", "dsyevd", "cheevd", "zheevd"},
                                                       {"sgeev", "dgeev", "cgeev", "zgeev"},
                                                       {"sgesdd", "dgesdd", "cgesdd", "zgesdd"}};

enum State { kNotLoaded, kUsable, kUnusable };
std::atomic<State> state{kNotLoaded};
void* addresses[kFunctions][kElements];

// The library's count of threads is one for the process, so the last user to leave restores it.
struct LibraryThreads {
  int (*get)() = nullptr;
  void (*set)(int) = nullptr;
  std::mutex mutex;
  int users = 0, before = 1;

  // A library that has none of these, such as Accelerate, keeps its threads.
  void find(void* function) {
    Dl_info found;
    void* module = dladdr(function, &found) ? dlopen(found.dli_fname, RTLD_LAZY) : nullptr;
    if (!module) return;
    for (auto [getter, setter] :
         {std::pair{"scipy_openblas_get_num_threads", "scipy_openblas_set_num_threads"},
          std::pair{"openblas_get_num_threads", "openblas_set_num_threads"},
          std::pair{"MKL_Get_Max_Threads", "MKL_Set_Num_Threads"}}) {
      if (!dlsym(module, getter) || !dlsym(module, setter)) continue;
      get = reinterpret_cast<int (*)()>(dlsym(module, getter));
      set = reinterpret_cast<void (*)(int)>(dlsym(module, setter));
      return;
    }
  }

  void restore() const {
    if (before != 1) set(before);
  }
} threads;

// A child has none of the threads that were in the library.
void reset_in_child() {
  if (std::exchange(threads.users, 0) > 0) threads.restore();
  threads.mutex.unlock();
}

Ref exports_of(const char* module) {
  Ref imported = Ref::steal(or_park([&] { return PyImport_ImportModule(module); }));
  return Ref::steal(PyObject_GetAttrString(imported.get(), "__pyx_capi__"));
}

State find_functions(PyObject* exports) {
  for (int function = 0; function < kFunctions; ++function) {
    for (int element = 0; element < kElements; ++element) {
      Ref capsule = Ref::steal(PyMapping_GetItemString(exports, kNames[function][element]));
      const char* signature = PyCapsule_GetName(capsule.get());
      check(signature != nullptr);
      if (!std::strstr(signature, ", int *")) return kUnusable;
      addresses[function][element] = PyCapsule_GetPointer(capsule.get(), signature);
    }
  }
  threads.find(addresses[0][0]);
  pthread_atfork([] { threads.mutex.lock(); }, [] { threads.mutex.unlock(); }, reset_in_child);
  return kUsable;
}

}  // namespace

bool load_library() {
  if (state == kNotLoaded) {
    HoldGil gil;
    Ref lapack = exports_of("scipy.linalg.cython_lapack");
    // An import lets other threads run.
    if (state == kNotLoaded) state = find_functions(lapack.get());
  }
  return state == kUsable;
}

void* address_of(Function function, Element element) {
  return addresses[function][static_cast<int>(element)];
}

WithoutLibraryThreads::WithoutLibraryThreads() {
  std::lock_guard<std::mutex> lock(threads.mutex);
  if (threads.users++ > 0 || !threads.get) return;
  threads.before = threads.get();
  if (threads.before != 1) threads.set(1);
}

WithoutLibraryThreads::~WithoutLibraryThreads() {
  std::lock_guard<std::mutex> lock(threads.mutex);
  if (--threads.users == 0) threads.restore();
}

}  // namespace tapeflow::linalg
