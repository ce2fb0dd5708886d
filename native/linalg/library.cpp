#include "linalg/library.h"

#include <dlfcn.h>
#include <pthread.h>

#include <cstring>
#include <mutex>

#include "python.h"

namespace tapeflow::linalg {
namespace {

constexpr int kElements = 4;
constexpr const char* kNames[kFunctions][kElements] = {
    {"sgemm", "dgemm", "cgemm", "zgemm"},     {"sgemv", "dgemv", "cgemv", "zgemv"},
    {"sgetrf", "dgetrf", "cgetrf", "zgetrf"}, {"sgeqrf", "dgeqrf", "cgeqrf", "zgeqrf"},
    {"sorgqr", "dorgqr", "cungqr", "zungqr"}, {"ssyevd", "dsyevd", "cheevd", "zheevd"},
    {"sgeev", "dgeev", "cgeev", "zgeev"},     {"sgesdd", "dgesdd", "cgesdd", "zgesdd"}};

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

State find_functions(PyObject* blas, PyObject* lapack) {
  for (int function = 0; function < kFunctions; ++function) {
    for (int element = 0; element < kElements; ++element) {
      PyObject* exports = function <= kGemv ? blas : lapack;
      Ref capsule = Ref::steal(PyMapping_GetItemString(exports, kNames[function][element]));
      const char* signature = PyCapsule_GetName(capsule.get());
      check(signature != nullptr);
      if (!std::strstr(signature, ", int *")) return kUnusable;
      addresses[function][element] = PyCapsule_GetPointer(capsule.get(), signature);
    }
  }
  threads.find(addresses[kGemm][0]);
  pthread_atfork([] { threads.mutex.lock(); }, [] { threads.mutex.unlock(); }, reset_in_child);
  return kUsable;
}

// The rectangle of C -= A B that starts at a row and a column.
struct Product {
  Element element;
  char* c;
  int64_t stride;
  Factor a, b;
  int64_t depth;

  bool is_complex() const { return element >= Element::kComplex64; }
  bool is_double() const { return element == Element::kFloat64 || element == Element::kComplex128; }
  int64_t item() const { return (is_double() ? 8 : 4) * (is_complex() ? 2 : 1); }

  const char* at(const Factor& x, int64_t row, int64_t column) const {
    if (x.adjoint) std::swap(row, column);
    return static_cast<const char*>(x.data) + (row * x.stride + column) * item();
  }

  const void* number(bool negative) const {
    static constexpr float singles[2][2] = {{1, 0}, {-1, 0}};
    static constexpr double doubles[2][2] = {{1, 0}, {-1, 0}};
    return is_double() ? static_cast<const void*>(doubles[negative]) : singles[negative];
  }

  // The library is column-major, so it sees the transpose of each matrix.
  void rectangle(int64_t row, int64_t column, int64_t rows, int64_t columns) const {
    const char *left = at(a, row, 0), *right = at(b, 0, column);
    char* result = c + (row * stride + column) * item();
    if (columns > 1 || b.adjoint || (a.adjoint && is_complex())) {
      call(kGemm, element, b.adjoint ? "C" : "N", a.adjoint ? "C" : "N", columns, rows, depth,
           number(true), right, b.stride, left, a.stride, number(false), result, stride);
    } else {
      call(kGemv, element, a.adjoint ? "N" : "T", a.adjoint ? rows : depth,
           a.adjoint ? depth : rows, number(true), left, a.stride, right, b.stride, number(false),
           result, stride);
    }
  }

  void upper_triangle(int64_t start, int64_t order) const {
    if (order <= 2 * kLeaf) return rectangle(start, start, order, order);
    int64_t half = order / 2 / kLeaf * kLeaf;
    upper_triangle(start, half);
    rectangle(start, start + half, half, order - half);
    upper_triangle(start + half, order - half);
  }
};

// The side of the tiles along an axis. Each tile packs its operands again, so they are few.
int64_t tile_side(int64_t extent, bool is_longer) {
  constexpr int64_t kLongest = 384;
  int64_t tiles = (extent + kLongest - 1) / kLongest;
  if (is_longer) tiles += tiles % 2;
  return (extent + tiles * kLeaf - 1) / (tiles * kLeaf) * kLeaf;
}

}  // namespace

bool load_library() {
  if (state == kNotLoaded) {
    HoldGil gil;
    Ref blas = exports_of("scipy.linalg.cython_blas");
    Ref lapack = exports_of("scipy.linalg.cython_lapack");
    // An import lets other threads run.
    if (state == kNotLoaded) state = find_functions(blas.get(), lapack.get());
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

void subtract_product(Element element, void* c, int64_t stride, Factor a, Factor b, int64_t rows,
                      int64_t columns, int64_t depth, bool upper) {
  Product product{element, static_cast<char*>(c), stride, a, b, depth};
  // The tiles follow from the sizes alone, so that any number of threads gives the same bits.
  bool shared = static_cast<double>(rows) * columns * depth >= 16 * kTaskWork;
  int64_t height = shared ? tile_side(rows, rows >= columns) : rows;
  int64_t width = upper ? height : shared ? tile_side(columns, columns > rows) : columns;
  int64_t down = (rows + height - 1) / height, across = (columns + width - 1) / width;
  parallel_for(down * across, true, [&](int64_t tile) {
    int64_t row = tile / across * height, column = tile % across * width;
    int64_t tile_rows = std::min(height, rows - row);
    if (upper && column == row) {
      product.upper_triangle(row, tile_rows);
    } else if (!upper || column > row) {
      product.rectangle(row, column, tile_rows, std::min(width, columns - column));
    }
  });
}

}  // namespace tapeflow::linalg
