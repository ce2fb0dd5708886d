// Factorizations and solves in place, for any of the numbers of numbers.h. Part of batches.h.
//
// Each one works on whole rows, which are contiguous, so a Cholesky factor is kept as U, the
// adjoint of L. Above kLeaf a matrix of scalars is cut in two, which leaves nearly all the work to
// matrix products.

// Where to cut a matrix, such that leaves are whole.
inline int64_t first_half(int64_t n) { return (n / 2 + kLeaf - 1) / kLeaf * kLeaf; }

// `subtract_rows` on as many pieces of kCount items as fit, whose sums stay in registers. An item
// is a number, or a vector of reals that are neighbours in a row. Returns the columns that it did.
template <class Item, int kCount, class N>
int64_t subtract_pieces(N* row, View<N> weights, const N* rows, int64_t stride, int64_t depth,
                        int64_t width) {
  constexpr int64_t kStep = sizeof(Item) / sizeof(N);
  int64_t done = 0;
  for (; done + kCount * kStep <= width; done += kCount * kStep) {
    Item sums[kCount], x;
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) std::memcpy(&sums[i], row + done + i * kStep, sizeof(Item));
    for (int64_t j = 0; j < depth; ++j) {
      N weight = weights(0, j);
#pragma GCC unroll 8
      for (int i = 0; i < kCount; ++i) {
        std::memcpy(&x, rows + j * stride + done + i * kStep, sizeof(Item));
        sums[i] = sums[i] - weight * x;
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) std::memcpy(row + done + i * kStep, &sums[i], sizeof(Item));
  }
  return done;
}

// Subtracts from a row the first `depth` of some rows, times the first row of `weights`.
template <class N>
[[gnu::always_inline]] inline void subtract_rows(N* row, View<N> weights, Matrix<N> rows,
                                                 int64_t depth, int64_t width) {
  if (depth == 0) return;
  int64_t at = 0, stride = rows.stride;
  if constexpr (std::is_floating_point_v<N>) {
    using Narrow = typename VectorOf<N, 16 / sizeof(N)>::Type;
    if (width >= kLanesOf<Narrow>) {
      at += subtract_pieces<Vector<N>, 8>(row, weights, rows[0], stride, depth, width);
      at +=
          subtract_pieces<Vector<N>, 2>(row + at, weights, rows[0] + at, stride, depth, width - at);
      at +=
          subtract_pieces<Vector<N>, 1>(row + at, weights, rows[0] + at, stride, depth, width - at);
      at += subtract_pieces<Narrow, 1>(row + at, weights, rows[0] + at, stride, depth, width - at);
    }
  } else if constexpr (kIsScalar<N>) {
    for (int64_t j = 0; j < depth; ++j) {
      N weight = weights(0, j), *source = rows[j];
      for (int64_t i = 0; i < width; ++i) row[i] = row[i] - weight * source[i];
    }
    return;
  } else {
    at += subtract_pieces<N, 3>(row, weights, rows[0], stride, depth, width);
  }
  subtract_pieces<N, 1>(row + at, weights, rows[0] + at, stride, depth, width - at);
}

template <class N, class Divisor>
void divide_row(N* row, Divisor divisor, int64_t width) {
  for (int64_t i = 0; i < width; ++i) row[i] = row[i] / divisor;
}

template <class N>
void set_identity(Matrix<N> x, int64_t rows, int64_t columns) {
  std::fill_n(x.data, rows * columns, N{});
  for (int64_t i = 0; i < std::min(rows, columns); ++i) x[i][i] = from_real<N>(splat<Real<N>>(1));
}

// Whether a pivot is a normal number, and more than the rounding errors of terms of a total size.
template <class V>
bool stands_out(V pivot, V terms) {
  V noise = terms * (8 * Limits<V>::epsilon()) + Limits<V>::min();
  return all((pivot > noise) & (pivot < Limits<V>::max()));
}

enum class Triangle { kLower, kUnitLower, kUpper, kUnitUpper };

// `substitute`, without cutting B into strips.
template <class N>
[[gnu::noinline]] void substitute_strip(View<N> a, Triangle triangle, Matrix<N> b, int64_t n,
                                        int64_t width) {
  bool upper = triangle == Triangle::kUpper || triangle == Triangle::kUnitUpper;
  bool is_unit = triangle == Triangle::kUnitLower || triangle == Triangle::kUnitUpper;
  if constexpr (kIsScalar<N>) {
    if (n > kLeaf) {
      int64_t half = first_half(n), first = upper ? half : 0, second = upper ? 0 : half;
      int64_t known = upper ? n - half : half;
      substitute_strip(a.from(first, first), triangle, b.from(first, 0), known, width);
      subtract_product(b.from(second, 0), a.from(second, first), b.from(first, 0), n - known, width,
                       known);
      return substitute_strip(a.from(second, second), triangle, b.from(second, 0), n - known,
                              width);
    }
  }
  for (int64_t known = 0; known < n; ++known) {
    int64_t i = upper ? n - 1 - known : known, first = upper ? i + 1 : 0;
    subtract_rows(b[i], a.from(i, first), b.from(first, 0), known, width);
    if (!is_unit) divide_row(b[i], a(i, i), width);
  }
}

// Replaces B, of `width` columns, with X in A X = B. Reads one triangle of A.
template <class N>
void substitute(View<N> a, Triangle triangle, Matrix<N> b, int64_t n, int64_t width) {
  if constexpr (kIsScalar<N>) {
    constexpr int64_t kWidest = 256;
    if (width > (n > 2 * kLeaf ? kWidest / 4 : kWidest)) {
      int64_t threads = thread_count();  // Where strips begin changes no result.
      int64_t strips = (width + threads * kWidest - 1) / (threads * kWidest) * threads;
      int64_t strip = (width + strips * kLeaf - 1) / (strips * kLeaf) * kLeaf;
      bool shared = static_cast<double>(n) * n * width >= 8 * kTaskWork;
      return parallel_for((width + strip - 1) / strip, shared, [&](int64_t i) {
        substitute_strip(a, triangle, b.from(0, i * strip), n, std::min(strip, width - i * strip));
      });
    }
  }
  substitute_strip(a, triangle, b, n, width);
}

// Replaces the upper triangle of A with U in adjoint(U) U = A. A pivot that is not positive leaves
// NaN or zero on the diagonal.
template <class N>
[[gnu::noinline]] void cholesky(Matrix<N> a, int64_t n) {
  if constexpr (kIsScalar<N>) {
    if (n > kLeaf) {
      int64_t half = first_half(n), rest = n - half;
      Matrix<N> corner = a.from(0, half);
      cholesky(a, half);
      substitute(adjoint(a), Triangle::kLower, corner, half, rest);
      subtract_product(a.from(half, half), adjoint(corner), corner, rest, rest, half, true);
      return cholesky(a.from(half, half), rest);
    }
  }
  for (int64_t i = 0; i < n; ++i) {
    subtract_rows(a[i] + i, adjoint(a).from(i, 0), a.from(0, i), i, n - i);
    Real<N> root = square_root(real(a[i][i]));
    a[i][i] = from_real<N>(root);
    divide_row(a[i] + i + 1, root, n - i - 1);
  }
}

// Replaces the upper triangle of S with the triangle W in adjoint(W) U + adjoint(U) W = S.
template <class N>
[[gnu::noinline]] void cholesky_tangent(Matrix<N> u, Matrix<N> s, int64_t n) {
  if constexpr (kIsScalar<N>) {
    if (n > kLeaf) {
      int64_t half = first_half(n), rest = n - half;
      Matrix<N> corner = s.from(0, half), known = u.from(0, half), last = s.from(half, half);
      cholesky_tangent(u, s, half);
      for (int64_t i = 1; i < half; ++i) std::fill_n(s[i], i, N{});
      subtract_product(corner, adjoint(s), known, half, rest, half);
      substitute(adjoint(u), Triangle::kLower, corner, half, rest);
      subtract_product(last, adjoint(corner), known, rest, rest, half, true);
      subtract_product(last, adjoint(known), corner, rest, rest, half, true);
      return cholesky_tangent(u.from(half, half), last, rest);
    }
  }
  for (int64_t i = 0; i < n; ++i) {
    subtract_rows(s[i] + i, adjoint(s).from(i, 0), u.from(0, i), i, n - i);
    subtract_rows(s[i] + i, adjoint(u).from(i, 0), s.from(0, i), i, n - i);
    Real<N> root = real(u[i][i]), slope = real(s[i][i]) / (root + root);
    s[i][i] = from_real<N>(slope);
    for (int64_t j = i + 1; j < n; ++j) s[i][j] = (s[i][j] - u[i][j] * slope) / root;
  }
}

// Replaces Y with the Hermitian X for which U X has the upper triangle of Y, but for the imaginary
// part of its diagonal. This is twice the work of `cholesky`.
template <class N>
[[gnu::noinline]] void cholesky_cotangent(View<N> u, Matrix<N> y, int64_t n) {
  if constexpr (kIsScalar<N>) {
    if (n > kLeaf) {
      int64_t half = first_half(n), rest = n - half;
      Matrix<N> corner = y.from(0, half), mirror = y.from(half, 0), last = y.from(half, half);
      cholesky_cotangent(u.from(half, half), last, rest);
      subtract_product(corner, u.from(0, half), last, half, rest, rest);
      substitute(u, Triangle::kUpper, corner, half, rest);
      copy_adjoint(mirror, view(corner), half, rest);
      subtract_product(y, u.from(0, half), mirror, half, half, rest, true);
      return cholesky_cotangent(u, y, half);
    }
  }
  for (int64_t i = n - 1; i >= 0; --i) {
    int64_t rest = n - i - 1;
    Real<N> root = real(u(i, i));
    subtract_rows(y[i] + i + 1, u.from(i, i + 1), y.from(i + 1, i + 1), rest, rest);
    divide_row(y[i] + i + 1, root, rest);
    N sum = y[i][i];
    for (int64_t j = i + 1; j < n; ++j) {
      y[j][i] = conj(y[i][j]);
      sum = sum - u(i, j) * y[j][i];
    }
    y[i][i] = from_real<N>(real(sum) / root);
  }
}

// Gaussian elimination with partial pivoting, which leaves L and U in the matrix.
template <class N>
class Elimination {
 public:
  // The rows of `b`, which has `width` columns, are exchanged along with those of `a`.
  Elimination(Matrix<N> a, int64_t n, Matrix<N> b, int64_t width)
      : a_(a), b_(b), n_(n), width_(width) {}

  // False if a pivot is lost in the rounding errors of the terms that were subtracted from it.
  [[gnu::noinline]] bool run() {
    if constexpr (kIsScalar<N>) {
      n_ > kLeaf ? eliminate_blocks(0, n_) : eliminate_rows();
    } else {
      eliminate_rows();
    }
    return has_clear_pivots();
  }

  // Of the permutation.
  Real<N> sign() const { return sign_; }

 private:
  template <class Mask>
  void exchange(Mask where, int64_t i, int64_t j) {
    for (auto [x, width] : {std::pair{a_, n_}, std::pair{b_, width_}}) {
      N *first = x[i], *second = x[j];
      for (int64_t k = 0; k < width; ++k) {
        N kept = first[k];
        first[k] = select(where, second[k], kept);
        second[k] = select(where, kept, second[k]);
      }
    }
    sign_ = where ? -sign_ : sign_;
  }

  void eliminate_rows() {
    using V = Real<N>;
    for (int64_t j = 0; j + 1 < n_; ++j) {
      V largest = magnitude(a_[j][j]), pivot{};
      for (int64_t i = j + 1; i < n_; ++i) {
        V size = magnitude(a_[i][j]);
        pivot = size > largest ? splat<V>(i) : pivot;
        largest = size > largest ? size : largest;
      }
      if constexpr (kIsScalar<N>) {
        if (pivot > 0) exchange(true, j, static_cast<int64_t>(pivot));
      } else if (any(pivot > 0)) {
        for (int64_t i = j + 1; i < n_; ++i) {
          if (auto here = pivot == splat<V>(i); any(here)) exchange(here, j, i);
        }
      }
      for (int64_t i = j + 1; i < n_; ++i) {
        N *row = a_[i], *top = a_[j], weight = row[j] = row[j] / top[j];
        for (int64_t k = j + 1; k < n_; ++k) row[k] = row[k] - weight * top[k];
      }
    }
  }

  // Eliminates below the diagonal in `count` columns, and updates only those.
  void eliminate_blocks(int64_t start, int64_t count) {
    if (count <= kLeaf) return eliminate_panel(start, count);
    int64_t half = first_half(count), middle = start + half;
    Matrix<N> corner = a_.from(start, middle);
    eliminate_blocks(start, half);
    substitute(view(a_.from(start, start)), Triangle::kUnitLower, corner, half, count - half);
    subtract_product(a_.from(middle, middle), view(a_.from(middle, start)), corner, n_ - middle,
                     count - half, half);
    eliminate_blocks(middle, count - half);
  }

  // Works on the adjoint of a tall panel, in which its columns are contiguous.
  void eliminate_panel(int64_t start, int64_t count) {
    int64_t rows = n_ - start, stride = ((rows + 15) / 16 | 1) * 16;  // Odd in cache lines.
    Buffer memory = allocate(stride * count * sizeof(N));
    Matrix<N> panel{reinterpret_cast<N*>(memory.data()), stride};
    copy_adjoint(panel, view(a_.from(start, start)), rows, count);
    for (int64_t j = 0; j < count; ++j) {
      N* column = panel[j];
      subtract_rows(column + j, view(panel.from(j, 0)), panel.from(0, j), j, rows - j);
      if (int64_t pivot = j + largest_of(column + j, rows - j); pivot != j) {
        exchange(true, start + j, start + pivot);
        for (int64_t k = 0; k < count; ++k) std::swap(panel[k][j], panel[k][pivot]);
      }
      divide_row(column + j + 1, column[j], rows - j - 1);
      for (int64_t k = j + 1; k < count; ++k) {  // This completes row j of U.
        N sum = panel[k][j];
        for (int64_t i = 0; i < j; ++i) sum = sum - panel[k][i] * panel[i][j];
        panel[k][j] = sum;
      }
    }
    copy_adjoint(a_.from(start, start), view(panel), count, rows);
  }

  static int64_t largest_of(const N* x, int64_t count) {
    int64_t found = 0;
    Real<N> largest = magnitude(x[0]);
    for (int64_t i = 1; i < count; ++i) {
      if (__builtin_expect(magnitude(x[i]) > largest, 0)) largest = magnitude(x[found = i]);
    }
    return found;
  }

  // Takes a few pivots at a time, so that it reads U along its rows.
  bool has_clear_pivots() const {
    constexpr int64_t kBlock = 16;
    for (int64_t start = 0; start < n_; start += kBlock) {
      int64_t end = std::min(start + kBlock, n_);
      Real<N> terms[kBlock];
      for (int64_t j = start; j < end; ++j) terms[j - start] = Real<N>{};
      for (int64_t k = 0; k < end; ++k) {
        for (int64_t j = std::max(start, k + 1); j < end; ++j) {
          terms[j - start] += magnitude(a_[j][k]) * magnitude(a_[k][j]);
        }
      }
      for (int64_t j = start; j < end; ++j) {
        if (!stands_out(magnitude(a_[j][j]), terms[j - start])) return false;
      }
    }
    return true;
  }

  Matrix<N> a_, b_;
  int64_t n_, width_;
  Real<N> sign_ = splat<Real<N>>(1);
};

// Applies the reflection 1 - tau v adjoint(v) to the rows of X from `j` on, where v is 1 and then
// the column of A below (j, j). `sums` has room for a row.
template <class N>
void reflect(Matrix<N> a, int64_t j, int64_t rows, N tau, Matrix<N> x, int64_t width, N* sums) {
  for (int64_t k = 0; k < width; ++k) sums[k] = N{} - x[j][k];
  subtract_rows(sums, adjoint(a).from(j, j + 1), x.from(j + 1, 0), rows - j - 1, width);
  for (int64_t k = 0; k < width; ++k) x[j][k] = x[j][k] + (sums[k] = sums[k] * tau);
  for (int64_t i = j + 1; i < rows; ++i) {
    N weight = a[i][j];
    for (int64_t k = 0; k < width; ++k) x[i][k] = x[i][k] + weight * sums[k];
  }
}

// Householder's QR with LAPACK's signs. It leaves R in the upper triangle of A, and writes `kept`
// columns of Q. False if a square leaves the range of the numbers.
template <class N>
[[gnu::noinline]] bool householder(Matrix<N> a, int64_t rows, int64_t columns, Matrix<N> q,
                                   int64_t kept) {
  using V = Real<N>;
  N taus[kLeaf], sums[kLeaf];
  int64_t count = std::min(rows, columns);
  for (int64_t j = 0; j < count; ++j) {
    N top = a[j][j];
    V squares = real(top * conj(top)), rest = magnitude(top - from_real<N>(real(top)));
    for (int64_t i = j + 1; i < rows; ++i) {
      squares += real(a[i][j] * conj(a[i][j])), rest += magnitude(a[i][j]);
    }
    auto is_done = rest == 0;
    V tested = is_done ? splat<V>(1) : squares;
    if (!all(tested > Limits<N>::min() / Limits<N>::epsilon()) || !all(tested < Limits<N>::max())) {
      return false;
    }
    V length = square_root(tested), beta = is_negative(real(top)) ? length : -length;
    N gap = top - from_real<N>(beta);
    taus[j] = select(is_done, N{}, (N{} - gap) / beta);
    a[j][j] = select(is_done, top, from_real<N>(beta));
    for (int64_t i = j + 1; i < rows; ++i) a[i][j] = a[i][j] / gap;
    reflect(a, j, rows, conj(taus[j]), a.from(0, j + 1), columns - j - 1, sums);
  }
  set_identity(q, rows, kept);
  for (int64_t j = count - 1; j >= 0; --j) {
    reflect(a, j, rows, taus[j], q.from(0, j), kept - j, sums);
  }
  return true;
}
