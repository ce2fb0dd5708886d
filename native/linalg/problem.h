// A batch of factorizations or solves, as the routines in this folder take it.
//
// A routine serves the regular case alone, and returns false if a matrix is singular, indefinite,
// out of range or too close to any of these. The primitive's NumPy reference then decides what the
// call gives or raises, so failures are described in one place.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "executor/pool.h"

namespace tapeflow::linalg {

// In the order of the names in instruction.cpp.
enum class Element { kFloat32, kFloat64, kComplex64, kComplex128 };
enum class Routine {
  kCholesky,
  kCholeskyTangent,
  kCholeskyCotangent,
  kTriangularSolve,
  kSolve,
  kLu,
  kEliminate,
  kDeterminant,
  kLogDeterminant,
  kCofactors,
  kQr,
  kEigh,
  kEig,
  kSvd,
  kTridiagonalSolve,
};

constexpr int kMostOperands = 2, kMostResults = 3;

// Matrices are row-major, and none is empty.
struct Problem {
  Routine routine;
  Element element;
  int64_t count, rows, columns;                 // Of the first operand.
  int64_t width;                                // The columns of the last operand.
  bool lower, adjoint, full, vectors, perturb;  // The parameters of the primitives.
  const char* operands[kMostOperands];
  char* results[kMostResults];
  const char* factors;  // Null, or what kEliminate made of the first operand.
};

// Up to this order, a matrix is factored a row at a time. A larger one is cut into blocks.
constexpr int64_t kLeaf = 32;
// A task has at least this many multiply-adds, which repays waking a thread.
constexpr int64_t kTaskWork = 1 << 16;

// The routines of factors.h, compiled for each kind of processor.
bool run_portable(const Problem& problem);
bool run_avx2(const Problem& problem);
bool run_avx512(const Problem& problem);

bool run_lapack(const Problem& problem);
bool run_tridiagonal(const Problem& problem);

// Calls regular(begin, end) on shares of `count` items, and tells whether all returned true.
template <class Share>
bool all_shares(int64_t count, double work_of_each, const Share& regular) {
  auto most = static_cast<double>(std::min<int64_t>(count, 8 * thread_count()));
  auto tasks = static_cast<int64_t>(std::clamp(count * work_of_each / kTaskWork, 1.0, most));
  if (tasks == 1) return regular(0, count);
  std::atomic<bool> all{true};
  parallel_for(tasks, true, [&](int64_t task) {
    if (all && !regular(count * task / tasks, count * (task + 1) / tasks)) all = false;
  });
  return all;
}

}  // namespace tapeflow::linalg
