// The numbers that factors.h computes with: a real, a vector with a real of another matrix in each
// lane, or a complex pair of either. Part of batches.h.

template <class R, int kLanes>
struct VectorOf {
  typedef R Type __attribute__((vector_size(kLanes * sizeof(R))));
};

template <class V>
struct Complex {
  V re, im;
};

template <class N>
struct Traits {
  using Real = N;
  static constexpr bool kComplex = false;
};

template <class V>
struct Traits<Complex<V>> {
  using Real = V;
  static constexpr bool kComplex = true;
};

template <class N>
using Real = typename Traits<N>::Real;
template <class N>
constexpr bool kIsComplex = Traits<N>::kComplex;
template <class N>
constexpr bool kIsScalar = std::is_floating_point_v<Real<N>>;

template <class V>
auto lane(V x, [[maybe_unused]] int index) {
  if constexpr (std::is_arithmetic_v<V>) {
    return x;
  } else {
    return +x[index];
  }
}

// float or double.
template <class N>
using Scalar = decltype(lane(Real<N>{}, 0));
template <class N>
constexpr int kLanesOf = sizeof(Real<N>) / sizeof(Scalar<N>);
template <class N>
using Limits = std::numeric_limits<Scalar<N>>;
template <class N>
constexpr Element kElementOf =
    sizeof(Scalar<N>) == 4 ? (kIsComplex<N> ? Element::kComplex64 : Element::kFloat32)
                           : (kIsComplex<N> ? Element::kComplex128 : Element::kFloat64);

template <class V>
V splat(int64_t value) {
  return V{} + static_cast<Scalar<V>>(value);
}

// Whether a comparison holds in any lane.
template <class Mask>
bool any(Mask mask) {
  if constexpr (std::is_arithmetic_v<Mask>) {
    return mask;
  } else {
    uint64_t words[sizeof(Mask) / 8], all = 0;
    std::memcpy(words, &mask, sizeof(Mask));
    for (uint64_t word : words) all |= word;
    return all != 0;
  }
}

template <class Mask>
bool all(Mask mask) {
  return !any(mask == 0);
}

template <class V>
V square_root(V x) {
  if constexpr (kIsScalar<V>) {
    return std::sqrt(x);
  } else {
    for (int i = 0; i < kLanesOf<V>; ++i) x[i] = std::sqrt(x[i]);
    return x;
  }
}

// By the sign bit, so also for -0.
template <class V>
auto is_negative(V x) {
  if constexpr (kIsScalar<V>) {
    return std::signbit(x);
  } else {
    return reinterpret_cast<decltype(x < x)>(x) < 0;
  }
}

template <class N>
Real<N> real(N x) {
  if constexpr (kIsComplex<N>) {
    return x.re;
  } else {
    return x;
  }
}

template <class N>
N from_real(Real<N> x) {
  if constexpr (kIsComplex<N>) {
    return {x, Real<N>{}};
  } else {
    return x;
  }
}

template <class N>
N conj(N x) {
  if constexpr (kIsComplex<N>) x.im = -x.im;
  return x;
}

// For a complex number, the sum of its parts' magnitudes, by which LAPACK chooses pivots.
template <class N>
Real<N> magnitude(N x) {
  if constexpr (kIsComplex<N>) {
    return magnitude(x.re) + magnitude(x.im);
  } else if constexpr (kIsScalar<N>) {
    return std::abs(x);
  } else {
    return x < 0 ? -x : x;
  }
}

template <class Mask, class N>
N select(Mask mask, N x, N y) {
  if constexpr (kIsComplex<N>) {
    return {mask ? x.re : y.re, mask ? x.im : y.im};
  } else {
    return mask ? x : y;
  }
}

template <class V>
Complex<V> operator+(Complex<V> x, Complex<V> y) {
  return {x.re + y.re, x.im + y.im};
}

template <class V>
Complex<V> operator-(Complex<V> x, Complex<V> y) {
  return {x.re - y.re, x.im - y.im};
}

template <class V>
Complex<V> operator*(Complex<V> x, Complex<V> y) {
  return {x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re};
}

template <class V>
Complex<V> operator*(Complex<V> x, V y) {
  return {x.re * y, x.im * y};
}

template <class V>
Complex<V> operator/(Complex<V> x, V y) {
  return {x.re / y, x.im / y};
}

// Scaled, so that no square overflows.
template <class V>
Complex<V> operator/(Complex<V> x, Complex<V> y) {
  Complex<V> unit = y / magnitude(y);
  return x * conj(unit) / (unit.re * y.re + unit.im * y.im);
}

// A window of a row-major matrix.
template <class N>
struct Matrix {
  N* data;
  int64_t stride;

  N* operator[](int64_t row) const { return data + row * stride; }
  Matrix from(int64_t row, int64_t column) const { return {data + row * stride + column, stride}; }
};

// A matrix or its adjoint, to be read only.
template <class N>
struct View {
  const N* data;
  int64_t stride;
  bool adjoint;

  int64_t down() const { return adjoint ? 1 : stride; }
  int64_t across() const { return adjoint ? stride : 1; }
  View from(int64_t row, int64_t column) const {
    return {data + row * down() + column * across(), stride, adjoint};
  }
  N operator()(int64_t row, int64_t column) const {
    N x = data[row * down() + column * across()];
    return adjoint ? conj(x) : x;
  }
};

template <class N>
View<N> view(Matrix<N> x) {
  return {x.data, x.stride, false};
}

template <class N>
View<N> adjoint(Matrix<N> x) {
  return {x.data, x.stride, true};
}

// The first or the second halves of two vectors, with their lanes taking turns.
template <int kHalf, class V, size_t... kLane>
V zip(V x, V y, std::index_sequence<kLane...>) {
  constexpr int n = sizeof...(kLane);
#ifdef __clang__
  return __builtin_shufflevector(x, y, (kHalf * n / 2 + kLane / 2 + kLane % 2 * n)...);
#else
  return __builtin_shuffle(x, y, decltype(x < y){(kHalf * n / 2 + kLane / 2 + kLane % 2 * n)...});
#endif
}

// Transposes a square that is as wide as a vector. It reads `present` rows, the last of which
// stands for the others, and writes `wanted` rows.
template <class V, class R = Scalar<V>>
void transpose_square(R* to, int64_t to_stride, const R* from, int64_t from_stride,
                      int present = kLanesOf<V>, int wanted = kLanesOf<V>) {
  constexpr int n = kLanesOf<V>;
  V rows[n], zipped[n];
#pragma GCC unroll 16
  for (int i = 0; i < n; ++i) {
    std::memcpy(&rows[i], from, sizeof(V));
    from += i + 1 < present ? from_stride : 0;
  }
#pragma GCC unroll 4
  for (int round = 1; round < n; round *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < n / 2; ++i) {
      zipped[2 * i] = zip<0>(rows[i], rows[i + n / 2], std::make_index_sequence<n>());
      zipped[2 * i + 1] = zip<1>(rows[i], rows[i + n / 2], std::make_index_sequence<n>());
    }
#pragma GCC unroll 16
    for (int i = 0; i < n; ++i) rows[i] = zipped[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < n; ++i) {
    if (i < wanted) std::memcpy(to + i * to_stride, &rows[i], sizeof(V));
  }
}

// The widest vector of a scalar type.
template <class R>
using Vector = typename VectorOf<R, kVectorBytes / sizeof(R)>::Type;

// Writes the adjoint of a matrix that has `rows` and `columns`.
template <class N>
[[gnu::noinline]] void copy_adjoint(Matrix<N> to, View<N> from, int64_t rows, int64_t columns) {
  constexpr int64_t kSide = kVectorBytes / sizeof(Scalar<N>);
  for (int64_t i = 0; i < rows; i += kSide) {
    for (int64_t j = 0; j < columns; j += kSide) {
      int64_t last_row = std::min(i + kSide, rows), last_column = std::min(j + kSide, columns);
      if constexpr (std::is_floating_point_v<N>) {
        if (last_row == i + kSide && last_column == j + kSide) {
          transpose_square<Vector<N>>(to[j] + i, to.stride, from.from(i, j).data, from.stride);
          continue;
        }
      }
      for (int64_t column = j; column < last_column; ++column) {
        for (int64_t row = i; row < last_row; ++row) to[column][row] = conj(from(row, column));
      }
    }
  }
}
