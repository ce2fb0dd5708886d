// LAPACK, through the pointers that SciPy exports to Cython.
#pragma once

#include <cstdint>
#include <type_traits>

#include "linalg/problem.h"

namespace tapeflow::linalg {

// Named as for real numbers. In the order of the names in library.cpp.
enum Function { kGeqrf, kOrgqr, kSyevd, kGeev, kGesdd, kFunctions };

// Imports SciPy the first time, which takes the GIL, so a task of the pool must not call it.
// False if SciPy's functions take other integers than 32-bit ones.
bool load_library();

void* address_of(Function function, Element element);

// Fortran takes every argument by address. Sizes have been checked to fit an int.
class Argument {
 public:
  Argument(int64_t size) : number_(static_cast<int>(size)), address_(&number_) {}
  Argument(const void* address) : address_(address) {}
  Argument(const Argument&) = delete;
  void* address() const { return const_cast<void*>(address_); }

 private:
  int number_ = 0;
  const void* address_;
};

template <class... Arguments>
void call(Function function, Element element, Arguments... arguments) {
  using Signature = void (*)(std::conditional_t<true, void*, Arguments>...);
  reinterpret_cast<Signature>(address_of(function, element))(Argument(arguments).address()...);
}

// While one of these lives, the library starts no threads. Its own would spin beside those of our
// pool, and would make the last bits of results depend on their number.
class WithoutLibraryThreads {
 public:
  WithoutLibraryThreads();
  WithoutLibraryThreads(const WithoutLibraryThreads&) = delete;
  ~WithoutLibraryThreads();
};

}  // namespace tapeflow::linalg
