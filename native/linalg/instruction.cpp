// The instruction that runs a routine of this folder.
#include <cstring>

#include "executor/program.h"
#include "linalg/problem.h"
#include "processor.h"

namespace tapeflow::linalg {
namespace {

constexpr const char* kElementNames[] = {"float32", "float64", "complex64", "complex128"};
constexpr const char* kRoutineNames[] = {"cholesky",
                                         "cholesky_tangent",
                                         "cholesky_cotangent",
                                         "triangular_solve",
                                         "solve",
                                         "lu",
                                         "eliminate",
                                         "determinant",
                                         "log_determinant",
                                         "cofactors",
                                         "qr",
                                         "eigh",
                                         "eig",
                                         "svd",
                                         "tridiagonal_solve"};

template <class Enum, size_t kCount>
Enum named(const char* name, const char* const (&names)[kCount]) {
  for (size_t i = 0; i < kCount; ++i) {
    if (std::strcmp(name, names[i]) == 0) return static_cast<Enum>(i);
  }
  raise(PyExc_ValueError, "unknown routine or dtype of linear algebra");
}

using Run = bool (*)(const Problem&);

Run run_for([[maybe_unused]] int vector_bytes) {
#ifdef __x86_64__
  if (vector_bytes == 64) return run_avx512;
  if (vector_bytes == 32) return run_avx2;
#endif
  return run_portable;
}

// ("linalg", routine, dtype, vector bytes, (count, rows, columns, width), (lower, adjoint, full,
// vectors, perturb), places, result slots, bytes of the results, the instruction to fall back on).
// A third place holds the factors of the first operand.
class Linalg : public Instruction {
 public:
  explicit Linalg(PyObject* args) {
    const char *routine, *dtype;
    long long count, rows, columns, width;
    int vector_bytes, lower, adjoint, full, vectors, perturb;
    PyObject *places, *targets, *bytes, *fallback;
    check(PyArg_ParseTuple(args, "ssi(LLLL)(ppppp)OOOO", &routine, &dtype, &vector_bytes, &count,
                           &rows, &columns, &width, &lower, &adjoint, &full, &vectors, &perturb,
                           &places, &targets, &bytes, &fallback));
    Problem& p = problem_;
    p.routine = named<Routine>(routine, kRoutineNames);
    p.element = named<Element>(dtype, kElementNames);
    p.count = count, p.rows = rows, p.columns = columns, p.width = width;
    p.lower = lower, p.adjoint = adjoint, p.full = full, p.vectors = vectors, p.perturb = perturb;
    places_ = to_places(places), targets_ = to_ints(targets), bytes_ = to_ints(bytes);
    if (places_.size() > kMostOperands + 1 || targets_.size() > kMostResults) {
      raise(PyExc_ValueError, "too many operands or results for a routine of linear algebra");
    }
    fallback_ = make_instruction(fallback);
    run_factors_ = run_for(usable_vector_bytes(vector_bytes));
  }

  void run(Buffer* slots) const override {
    Problem p = problem_;
    Buffer results[kMostResults];
    for (size_t i = 0; i < places_.size(); ++i) {
      (i < kMostOperands ? p.operands[i] : p.factors) = places_[i].in(slots);
    }
    for (size_t i = 0; i < targets_.size(); ++i) {
      results[i] = allocate(bytes_[i]);
      p.results[i] = results[i].data();
    }
    if (!is_regular(p)) return fallback_->run(slots);
    for (size_t i = 0; i < targets_.size(); ++i) slots[targets_[i]] = std::move(results[i]);
  }

 private:
  bool is_regular(const Problem& p) const {
    if (!p.count || !p.rows || !p.columns || !p.width) return false;
    switch (p.routine) {
      case Routine::kTridiagonalSolve:
        return run_tridiagonal(p);
      case Routine::kEigh:
      case Routine::kEig:
      case Routine::kSvd:
        return run_lapack(p);
      case Routine::kQr:
        return std::max(p.rows, p.columns) > kLeaf ? run_lapack(p) : run_factors_(p);
      default:
        return run_factors_(p);
    }
  }

  Problem problem_{};
  std::vector<Place> places_;
  std::vector<int64_t> targets_, bytes_;
  std::shared_ptr<const Instruction> fallback_;
  Run run_factors_;
};

InstructionKind<Linalg> linalg_kind("linalg");

}  // namespace
}  // namespace tapeflow::linalg
