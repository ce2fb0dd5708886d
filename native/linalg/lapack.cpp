// The decompositions that LAPACK does whole: spectra, and QR above kLeaf.
//
// Spectra are computed in double precision, as NumPy does. Their derivatives take values that are
// within a few rounding errors to be repeated, and single precision would push those further apart.
#include <cmath>
#include <complex>
#include <numeric>
#include <tuple>
#include <vector>

#include "linalg/library.h"
#include "tensor/memory.h"

namespace tapeflow::linalg {
namespace {

template <class T>
using Real = decltype(std::real(T()));
template <class T>
constexpr bool kIsComplex = !std::is_floating_point_v<T>;
template <class T>
using Double = std::conditional_t<kIsComplex<T>, std::complex<double>, double>;
template <class T>
constexpr Element kElementOf =
    sizeof(Real<T>) == 4 ? (kIsComplex<T> ? Element::kComplex64 : Element::kFloat32)
                         : (kIsComplex<T> ? Element::kComplex128 : Element::kFloat64);

template <class T>
class Array {
 public:
  explicit Array(int64_t size = 0) : buffer_(allocate(std::max<int64_t>(size, 1) * sizeof(T))) {}
  T* data() const { return reinterpret_cast<T*>(buffer_.data()); }
  T& operator[](int64_t i) const { return data()[i]; }

 private:
  Buffer buffer_;
};

// Memory whose size LAPACK tells, in its first element, when it is called with a size of -1.
template <class T>
struct Work {
  Array<T> array;
  int64_t size = -1;

  void grow() {
    size = static_cast<int64_t>(std::real(array[0]) * 1.001) + 1;  // It may have been rounded down.
    array = Array<T>(size);
  }
};

// Between row-major and column-major. `from` has `rows` that are `stride` apart.
template <class To, class From>
void transpose(To* to, const From* from, int64_t rows, int64_t columns, int64_t stride) {
  constexpr int64_t kSide = 8;
  for (int64_t start = 0; start < rows; start += kSide) {
    for (int64_t j = 0; j < columns; ++j) {
      for (int64_t i = start; i < std::min(start + kSide, rows); ++i) {
        to[j * rows + i] = static_cast<To>(from[i * stride + j]);
      }
    }
  }
}

// What the decompositions share. One serves many matrices of T, and computes with W.
template <class T, class W>
class Decomposition {
 protected:
  Decomposition(const Problem& p, int64_t columns_of_room)
      : p_(p), m_(p.rows), n_(p.columns), k_(std::min(m_, n_)), a_(m_ * columns_of_room) {}

  // False if the matrix is not finite, on which LAPACK may never return.
  bool load(int64_t index) {
    const T* from = reinterpret_cast<const T*>(p_.operands[0]) + index * m_ * n_;
    transpose(a_.data(), from, m_, n_, n_);
    return std::all_of(from, from + m_ * n_, [](T x) {
      return std::isfinite(std::real(x)) && std::isfinite(std::imag(x));
    });
  }

  template <class Item = T>
  Item* result(int which, int64_t index, int64_t size) const {
    return reinterpret_cast<Item*>(p_.results[which]) + index * size;
  }

  template <class... Arguments>
  bool succeeds(Function function, Arguments... arguments) const {
    int status = 0;
    call(function, kElementOf<W>, arguments..., &status);
    return status == 0;
  }

  const Problem& p_;
  int64_t m_, n_, k_;
  Array<W> a_;
  Work<W> work_;
};

template <class T>
struct Qr : Decomposition<T, T> {
  int64_t kept;
  Array<T> taus;
  Work<T> second_work;

  explicit Qr(const Problem& p)
      : Decomposition<T, T>(p, p.full ? std::max(p.rows, p.columns) : p.columns),
        kept(p.full ? p.rows : this->k_),
        taus(this->k_) {
    factor(), this->work_.grow();
    form_q(), second_work.grow();
  }

  bool factor() {
    return this->succeeds(kGeqrf, this->m_, this->n_, this->a_.data(), this->m_, taus.data(),
                          this->work_.array.data(), this->work_.size);
  }

  bool form_q() {
    return this->succeeds(kOrgqr, this->m_, kept, this->k_, this->a_.data(), this->m_, taus.data(),
                          second_work.array.data(), second_work.size);
  }

  bool run(int64_t index) {
    int64_t m = this->m_, n = this->n_;
    if (!this->load(index) || !factor()) return false;
    T* r = this->result(1, index, kept * n);
    transpose(r, this->a_.data(), n, kept, m);
    for (int64_t i = 1; i < kept; ++i) std::fill_n(r + i * n, std::min(i, n), T());
    if (!form_q()) return false;
    transpose(this->result(0, index, m * kept), this->a_.data(), kept, m, m);
    return true;
  }
};

template <class T>
struct Eigh : Decomposition<T, Double<T>> {
  Array<double> values;
  Work<double> reals;
  Work<int> integers;

  explicit Eigh(const Problem& p) : Decomposition<T, Double<T>>(p, p.rows), values(p.rows) {
    decompose(), this->work_.grow(), integers.grow();
    if (kIsComplex<T>) reals.grow();
  }

  bool decompose() {
    auto with = [&](auto... real_work) {
      return this->succeeds(kSyevd, this->p_.vectors ? "V" : "N", "L", this->n_, this->a_.data(),
                            this->n_, values.data(), this->work_.array.data(), this->work_.size,
                            real_work..., integers.array.data(), integers.size);
    };
    return kIsComplex<T> ? with(reals.array.data(), reals.size) : with();
  }

  bool run(int64_t index) {
    int64_t n = this->n_;
    if (!this->load(index) || !decompose()) return false;
    std::copy_n(values.data(), n, this->result(0, index, n));
    if (this->p_.vectors) transpose(this->result(1, index, n * n), this->a_.data(), n, n, n);
    return true;
  }
};

template <class T>
struct Eig : Decomposition<T, Double<T>> {
  using Result = std::complex<Real<T>>;
  Array<std::complex<double>> values;
  Array<double> reals;  // For a real matrix, the real parts of the values and then the others.
  Array<Double<T>> vectors;
  std::vector<int64_t> order;

  explicit Eig(const Problem& p)
      : Decomposition<T, Double<T>>(p, p.rows),
        values(p.rows),
        reals(2 * p.rows),
        vectors(p.vectors ? p.rows * p.rows : 0),
        order(p.rows) {
    decompose(), this->work_.grow();
  }

  bool decompose() {
    int64_t n = this->n_, size = this->work_.size;
    const char* job = this->p_.vectors ? "V" : "N";
    auto *a = this->a_.data(), *v = vectors.data(), *work = this->work_.array.data();
    if (kIsComplex<T>) {
      return this->succeeds(kGeev, "N", job, n, a, n, values.data(), v, n, v, n, work, size,
                            reals.data());
    }
    return this->succeeds(kGeev, "N", job, n, a, n, reals.data(), &reals[n], v, n, v, n, work,
                          size);
  }

  // A real matrix keeps a conjugate pair of vectors as their real and imaginary parts.
  std::complex<double> element(int64_t row, int64_t column) const {
    int64_t n = this->n_, at = column * n + row;
    if constexpr (!kIsComplex<T>) {
      if (values[column].imag() > 0) return {vectors[at], vectors[at + n]};
      if (values[column].imag() < 0) return {vectors[at - n], -vectors[at]};
    }
    return vectors[at];
  }

  bool run(int64_t index) {
    int64_t n = this->n_;
    if (!this->load(index) || !decompose()) return false;
    for (int64_t i = 0; i < n; ++i) {
      if (!kIsComplex<T>) values[i] = {reals[i], reals[n + i]};
      if (!std::isfinite(std::abs(values[i]))) return false;
    }
    auto key = [&](int64_t i) {
      auto value = static_cast<Result>(values[i]);
      return std::tuple{std::abs(value), value.imag(), i};
    };
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(), [&](int64_t i, int64_t j) { return key(i) < key(j); });
    Result* to = this->template result<Result>(0, index, n);
    for (int64_t column : order) *to++ = static_cast<Result>(values[column]);
    if (!this->p_.vectors) return true;
    to = this->template result<Result>(1, index, n * n);
    for (int64_t row = 0; row < n; ++row) {
      for (int64_t column : order) *to++ = static_cast<Result>(element(row, column));
    }
    return true;
  }
};

template <class T>
struct Svd : Decomposition<T, Double<T>> {
  int64_t left, right;  // How many vectors there are on each side.
  Array<double> values, reals;
  Array<Double<T>> u, v_adjoint;
  Array<int> integers;

  explicit Svd(const Problem& p)
      : Decomposition<T, Double<T>>(p, p.columns),
        left(vector_count(p.rows)),
        right(vector_count(p.columns)),
        values(this->k_),
        reals(kIsComplex<T> ? real_work() : 0),
        u(p.rows * left),
        v_adjoint(right * p.columns),
        integers(8 * this->k_) {
    decompose(), this->work_.grow();
  }

  int64_t vector_count(int64_t side) const {
    return !this->p_.vectors ? 1 : this->p_.full ? side : this->k_;
  }

  // The bounds in the manual of zgesdd, which does not tell this size.
  int64_t real_work() const {
    int64_t k = this->k_, longer = std::max(this->m_, this->n_);
    return this->p_.vectors ? k * std::max(5 * k + 7, 2 * (longer + k) + 1) : 7 * k;
  }

  bool decompose() {
    const char* job = !this->p_.vectors ? "N" : this->p_.full ? "A" : "S";
    auto with = [&](auto... real_work) {
      return this->succeeds(kGesdd, job, this->m_, this->n_, this->a_.data(), this->m_,
                            values.data(), u.data(), this->m_, v_adjoint.data(), right,
                            this->work_.array.data(), this->work_.size, real_work...,
                            integers.data());
    };
    return kIsComplex<T> ? with(reals.data()) : with();
  }

  bool run(int64_t index) {
    int64_t m = this->m_, n = this->n_;
    if (!this->load(index) || !decompose()) return false;
    std::copy_n(values.data(), this->k_, this->template result<Real<T>>(0, index, this->k_));
    if (!this->p_.vectors) return true;
    transpose(this->result(1, index, m * left), u.data(), left, m, m);
    T* v = this->result(2, index, n * right);
    for (int64_t i = 0; i < n * right; ++i) {
      v[i] = static_cast<T>(v_adjoint[i]);
      if constexpr (kIsComplex<T>) v[i] = std::conj(v[i]);
    }
    return true;
  }
};

template <class Kind>
bool run_batch(const Problem& p, bool shared) {
  double work = 8.0 * (p.rows + 8) * (p.columns + 8) * std::min(p.rows, p.columns);
  return all_shares(p.count, shared ? work : 0, [&](int64_t begin, int64_t end) {
    Kind decomposition(p);
    for (int64_t index = begin; index < end; ++index) {
      if (!decomposition.run(index)) return false;
    }
    return true;
  });
}

template <class T>
bool run_routine(const Problem& p, bool shared) {
  switch (p.routine) {
    case Routine::kQr:
      return run_batch<Qr<T>>(p, shared);
    case Routine::kEigh:
      return run_batch<Eigh<T>>(p, shared);
    case Routine::kEig:
      return run_batch<Eig<T>>(p, shared);
    default:
      return run_batch<Svd<T>>(p, shared);
  }
}

bool run_element(const Problem& p, bool shared) {
  switch (p.element) {
    case Element::kFloat32:
      return run_routine<float>(p, shared);
    case Element::kFloat64:
      return run_routine<double>(p, shared);
    case Element::kComplex64:
      return run_routine<std::complex<float>>(p, shared);
    default:
      return run_routine<std::complex<double>>(p, shared);
  }
}

}  // namespace

bool run_lapack(const Problem& p) {
  // Workspaces are several times a matrix, and LAPACK counts them in 32 bits.
  constexpr int64_t kMostElements = 1 << 27;
  // From here on one matrix takes so long that the library's own threads pay, though they then
  // spin.
  constexpr double kThreadedWork = 1 << 27;
  int64_t longer = std::max(p.rows, p.columns), shorter = std::min(p.rows, p.columns);
  if (longer > kMostElements / (p.full ? longer : shorter) || !load_library()) return false;
  if (p.count < 4 && static_cast<double>(longer) * shorter * shorter >= kThreadedWork) {
    return run_element(p, false);
  }
  WithoutLibraryThreads alone;
  return run_element(p, true);
}

}  // namespace tapeflow::linalg
