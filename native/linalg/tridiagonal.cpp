// Tridiagonal systems, by elimination with partial pivoting. The rows of the first operand are the
// diagonals above, on and below the main one, and its column i holds equation i.
#include <cmath>
#include <complex>
#include <limits>
#include <vector>

#include "linalg/problem.h"

namespace tapeflow::linalg {
namespace {

template <class T>
auto magnitude(T x) {
  return std::abs(std::real(x)) + std::abs(std::imag(x));
}

template <class T>
class Tridiagonal {
 public:
  explicit Tridiagonal(const Problem& p) : p_(p), n_(p.columns), width_(p.width), u_(n_) {}

  bool run(int64_t index) {
    const T* bands = reinterpret_cast<const T*>(p_.operands[0]) + index * 3 * n_;
    const T* b = reinterpret_cast<const T*>(p_.operands[1]) + index * n_ * width_;
    T* x = reinterpret_cast<T*>(p_.results[0]) + index * n_ * width_;
    Real largest = peak(bands, 3 * n_);
    if (!std::isfinite(largest) || !std::isfinite(peak(b, n_ * width_))) return false;
    std::copy_n(b, n_ * width_, x);
    eliminate(bands, bands + n_, bands + 2 * n_, x);
    return substitute(x, p_.perturb ? 2 * std::numeric_limits<Real>::epsilon() * largest : 0);
  }

 private:
  using Real = decltype(magnitude(T()));

  // A row of U, from its diagonal on.
  struct Row {
    T pivot, next, last;
  };

  // Infinite if any element is NaN.
  static Real peak(const T* x, int64_t count) {
    Real largest = 0;
    for (int64_t i = 0; i < count; ++i) {
      Real size = magnitude(x[i]);
      largest = std::max(largest, std::isnan(size) ? std::numeric_limits<Real>::infinity() : size);
    }
    return largest;
  }

  void eliminate(const T* above, const T* main, const T* below, T* x) {
    Row top{main[0], above[0], T()};
    for (int64_t i = 1; i < n_; ++i, x += width_) {
      Row other{below[i], main[i], above[i]};
      if (magnitude(other.pivot) > magnitude(top.pivot)) {
        std::swap(top, other);
        std::swap_ranges(x, x + width_, x + width_);
      }
      T weight = other.pivot / top.pivot;
      for (int64_t k = 0; k < width_; ++k) x[width_ + k] -= weight * x[k];
      u_[i - 1] = top;
      top = {other.next - weight * top.next, other.last - weight * top.last, T()};
    }
    u_[n_ - 1] = top;
  }

  // False unless every pivot exceeds `tiny`.
  bool substitute(T* x, Real tiny) const {
    for (int64_t i = n_ - 1; i >= 0; --i) {
      if (!(magnitude(u_[i].pivot) > tiny)) return false;
      for (T *at = x + i * width_, *end = at + width_; at < end; ++at) {
        T sum = *at;
        if (i + 2 < n_) sum -= u_[i].last * at[2 * width_];
        if (i + 1 < n_) sum -= u_[i].next * at[width_];
        *at = sum / u_[i].pivot;
      }
    }
    return true;
  }

  const Problem& p_;
  int64_t n_, width_;
  std::vector<Row> u_;
};

template <class T>
bool run_batch(const Problem& p) {
  return all_shares(p.count, 16.0 * p.columns * (p.width + 4), [&](int64_t begin, int64_t end) {
    Tridiagonal<T> system(p);
    for (int64_t index = begin; index < end; ++index) {
      if (!system.run(index)) return false;
    }
    return true;
  });
}

}  // namespace

bool run_tridiagonal(const Problem& p) {
  switch (p.element) {
    case Element::kFloat32:
      return run_batch<float>(p);
    case Element::kFloat64:
      return run_batch<double>(p);
    case Element::kComplex64:
      return run_batch<std::complex<float>>(p);
    default:
      return run_batch<std::complex<double>>(p);
  }
}

}  // namespace tapeflow::linalg
