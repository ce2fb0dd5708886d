// The tables that a Fourier transform of one length needs.
#pragma once

#include <algorithm>
#include <cmath>
#include <memory>

#include "kernels/fft_passes.h"
#include "tensor/memory.h"

namespace tapeflow {

// The powers of exp(-2 pi i / order). Each is the product of two from short tables, in more
// precision than T has where the processor offers it.
template <class T>
class RootsOfUnity {
  using Wide = std::conditional_t<sizeof(T) == 4, double, long double>;

 public:
  explicit RootsOfUnity(int64_t order) : order_(order) {
    while (int64_t(1) << 2 * bits_ < order) ++bits_;
    for (int64_t i = 0; i < int64_t(1) << bits_; ++i) {
      fine_.push_back(at_angle(i)), coarse_.push_back(at_angle(i << bits_));
    }
  }

  // Reflects the angle into the first eighth of a turn, so that symmetries hold exactly.
  Complex<T> operator()(int64_t power) const {
    int64_t angle = 4 * power;  // In quarter turns, times the order.
    bool below = angle > 2 * order_;
    if (below) angle = 4 * order_ - angle;
    bool left = angle > order_;
    if (left) angle = 2 * order_ - angle;
    bool steep = 2 * angle > order_;
    if (steep) angle = order_ - angle;
    Complex<Wide> z = coarse_[angle >> bits_] * fine_[angle & ((int64_t(1) << bits_) - 1)];
    if (steep) std::swap(z.re, z.im);
    return {T(left ? -z.re : z.re), T(below ? z.im : -z.im)};
  }

 private:
  Complex<Wide> at_angle(int64_t angle) const {
    Wide radians = Wide(1.57079632679489661923132169163975144L) * angle / order_;
    return {std::cos(radians), std::sin(radians)};
  }

  int64_t order_;
  int bits_ = 0;
  std::vector<Complex<Wide>> coarse_, fine_;
};

template <class T>
class Table {
 public:
  Table() = default;
  template <class Entry>
  Table(int64_t size, const Entry& entry) : buffer_(allocate(size * sizeof(Complex<T>))) {
    for (int64_t i = 0; i < size; ++i) data()[i] = entry(i);
  }
  Complex<T>* data() const { return reinterpret_cast<Complex<T>*>(buffer_.data()); }

 private:
  Buffer buffer_;
};

inline bool has_small_factors(int64_t length) { return length == 1 || !radices_of(length).empty(); }

// The first number from `least` on that has no prime factor above 5.
inline int64_t next_quick_length(int64_t least) {
  int64_t best = 2 * least;
  for (int64_t fives = 1; fives < best; fives *= 5) {
    for (int64_t odd = fives; odd < best; odd *= 3) {
      int64_t length = odd;
      while (length < least) length *= 2;
      best = std::min(best, length);
    }
  }
  return best;
}

// A complex transform, by one of three methods.
template <class T>
struct FftPlan {
  int64_t length;
  int64_t room;  // The elements that each of its two buffers needs.

  // Passes over a vector of signals.
  std::vector<int> radices;
  Table<T> roots;

  // One signal as a matrix: transforms of its columns, twiddles, and transforms of its rows.
  std::unique_ptr<FftPlan> columns, rows;
  Table<T> twiddles;

  // Bluestein's method for a large prime factor: a convolution with a chirp, at a longer length.
  std::unique_ptr<FftPlan> padded;
  Table<T> chirp, chirp_spectrum;  // The last is left for the caller to transform.

  FftPlan(int64_t length, bool as_matrix) : length(length), room(length) {
    if (!has_small_factors(length)) {
      plan_convolution(as_matrix);
    } else if (as_matrix) {
      plan_matrix();
    } else {
      radices = radices_of(length), roots = Table<T>(length, RootsOfUnity<T>(length));
    }
  }

 private:
  void plan_matrix() {
    int64_t height = std::sqrt(length);
    while (length % height) --height;
    int64_t width = length / height;
    columns = std::make_unique<FftPlan>(height, false);
    rows = std::make_unique<FftPlan>(width, false);
    RootsOfUnity<T> root(length);
    twiddles = Table<T>(length, [&](int64_t i) { return root(i / width * (i % width)); });
  }

  void plan_convolution(bool as_matrix) {
    room = next_quick_length(2 * length - 1);
    padded = std::make_unique<FftPlan>(room, as_matrix);
    RootsOfUnity<T> root(2 * length);
    chirp = Table<T>(length, [&](int64_t i) { return root(__int128(i) * i % (2 * length)); });
    chirp_spectrum = Table<T>(room, [&](int64_t i) {
      int64_t distance = std::min(i, room - i);
      return distance < length ? chirp.data()[distance].conjugate() : Complex<T>{};
    });
  }
};

}  // namespace tapeflow
