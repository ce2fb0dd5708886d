// Each routine on one matrix, or on one in each lane. Part of batches.h.

// The numbers that one example has in each operand and result, as `Example` computes them.
struct Extents {
  int64_t operands[kMostOperands] = {}, results[kMostResults] = {}, scratch = 0;

  explicit Extents(const Problem& p) {
    int64_t n = p.rows, whole = n * p.columns;
    operands[0] = results[0] = whole;
    switch (p.routine) {
      case Routine::kCholeskyTangent:
      case Routine::kSolve:
        scratch = whole;
        [[fallthrough]];
      case Routine::kCholeskyCotangent:
      case Routine::kTriangularSolve:
        operands[1] = results[0] = n * p.width;
        break;
      case Routine::kLu:
        scratch = n;
        break;
      case Routine::kEliminate:
        results[0] = whole + 2 * n;
        break;
      case Routine::kDeterminant:
      case Routine::kLogDeterminant:
        results[0] = 0, scratch = whole;
        break;
      case Routine::kCofactors:
        scratch = whole;
        break;
      case Routine::kQr: {
        int64_t kept = p.full ? n : std::min(n, p.columns);
        results[0] = n * kept, results[1] = kept * p.columns, scratch = whole;
        break;
      }
      default:
        break;
    }
  }
};

// Calls visit(row, column, rows, columns) for the blocks above the diagonal of a square matrix and
// on it, on all threads if they are many. A block and its mirror image fit in the cache.
template <class Visit>
void for_upper_blocks(int64_t n, const Visit& visit) {
  constexpr int64_t kSide = 64;
  if (n <= kSide) return visit(0, 0, n, n);
  parallel_for((n + kSide - 1) / kSide, n * n >= kTaskWork, [&](int64_t task) {
    for (int64_t row = task * kSide, column = row; column < n; column += kSide) {
      visit(row, column, std::min(kSide, n - row), std::min(kSide, n - column));
    }
  });
}

// Writes the adjoint of the lower triangle of a matrix as the upper one of another, times `scale`.
template <class N>
void lower_to_upper(Matrix<N> to, View<N> from, int64_t n, Scalar<N> scale = 1) {
  for_upper_blocks(n, [&](int64_t row, int64_t column, int64_t rows, int64_t columns) {
    copy_adjoint(to.from(row, column), from.from(column, row), columns, rows);
    for (int64_t i = row; scale != 1 && i < row + rows; ++i) {
      for (int64_t j = column; j < column + columns; ++j) to[i][j] = to[i][j] * (Real<N>{} + scale);
    }
  });
}

// Replaces a matrix with the adjoint of its upper triangle.
template <class N>
void upper_to_lower(Matrix<N> x, int64_t n) {
  for_upper_blocks(n, [&](int64_t row, int64_t column, int64_t rows, int64_t columns) {
    if (row != column) {
      copy_adjoint(x.from(column, row), view(x.from(row, column)), rows, columns);
      for (int64_t i = row; i < row + rows; ++i) std::fill_n(x[i] + column, columns, N{});
      return;
    }
    for (int64_t i = row; i < row + rows; ++i) {
      for (int64_t j = i + 1; j < row + rows; ++j) x[j][i] = conj(x[i][j]), x[i][j] = N{};
    }
  });
}

// A product of many numbers, as a mantissa and a power of two, so that it stays in range.
struct Product {
  Complex<double> mantissa;
  int64_t exponent = 0;

  template <class N>
  void multiply(N x, int index) {
    if constexpr (kIsComplex<N>) {
      mantissa = mantissa * Complex<double>{lane(x.re, index), lane(x.im, index)};
    } else {
      mantissa.re *= lane(x, index);
    }
    double size = magnitude(mantissa);
    if (size > 1e-9 && size < 1e9) return;
    int shift = 0;
    std::frexp(size, &shift);
    mantissa = std::isnormal(size) ? scaled(-shift) : Complex<double>{NAN, NAN};
    exponent += shift;
  }

  Complex<double> scaled(int64_t power) const {
    if (power == 0) return mantissa;
    int shift = static_cast<int>(std::clamp<int64_t>(power, -4096, 4096));
    return {std::ldexp(mantissa.re, shift), std::ldexp(mantissa.im, shift)};
  }
};

template <class N>
class Example {
 public:
  const N* operands[kMostOperands] = {};
  N *results[kMostResults] = {}, *scratch = nullptr;

  explicit Example(const Problem& problem) : p_(problem), n_(problem.rows) {}

  // The lanes hold `present` matrices of the batch, from `first` on.
  bool run(int64_t first, int present) {
    first_ = first, present_ = present;
    switch (p_.routine) {
      case Routine::kCholesky:
        return run_cholesky();
      case Routine::kCholeskyTangent:
        return run_cholesky_tangent();
      case Routine::kCholeskyCotangent:
        lower_to_upper(result(), operand(1), n_, 0.5);
        cholesky_cotangent<N>({operands[0], n_, true}, result(), n_);
        return true;
      case Routine::kTriangularSolve:
        substitute<N>({operands[0], n_, p_.adjoint},
                      p_.lower != p_.adjoint ? Triangle::kLower : Triangle::kUpper, right_side(),
                      n_, p_.width);
        return true;
      case Routine::kSolve:
        return solve(right_side(), p_.width);
      case Routine::kLu:
        return run_lu();
      case Routine::kEliminate:
        return run_eliminate();
      case Routine::kCofactors:
        return run_cofactors();
      case Routine::kQr:
        return run_qr();
      default:
        return run_determinant();
    }
  }

 private:
  using V = Real<N>;
  using R = Scalar<N>;

  View<N> operand(int index) const { return {operands[index], n_, false}; }
  Matrix<N> result() const { return {results[0], n_}; }

  Matrix<N> copy_of_matrix(N* to) const {
    std::copy_n(operands[0], n_ * p_.columns, to);
    return {to, p_.columns};
  }

  Matrix<N> right_side() const {
    std::copy_n(operands[1], n_ * p_.width, results[0]);
    return {results[0], p_.width};
  }

  bool run_cholesky() const {
    Matrix<N> u = result();
    lower_to_upper(u, operand(0), n_);
    cholesky(u, n_);
    for (int64_t i = 0; i < n_; ++i) {
      if (!stands_out(real(u[i][i]) * real(u[i][i]), real(operand(0)(i, i)))) return false;
    }
    upper_to_lower(u, n_);
    return true;
  }

  bool run_cholesky_tangent() const {
    Matrix<N> u{scratch, n_}, s = result();
    View<N> tangent = operand(1);
    lower_to_upper(u, operand(0), n_);
    lower_to_upper(s, tangent, n_);
    for (int64_t i = 0; i < n_; ++i) {
      for (int64_t j = i; j < n_; ++j) s[i][j] = (s[i][j] + tangent(i, j)) * (V{} + R(0.5));
    }
    cholesky_tangent(u, s, n_);
    upper_to_lower(s, n_);
    return true;
  }

  // Leaves L and U in `triangles_`, and the sign of their permutation in `sign_`.
  bool solve(Matrix<N> b, int64_t width) {
    if constexpr (kIsScalar<N>) {
      if (p_.factors) return solve_by_factors(b, width);
    }
    Matrix<N> a = copy_of_matrix(scratch);
    triangles_ = scratch;
    Elimination<N> elimination(a, n_, b, width);
    if (!elimination.run()) return false;
    sign_ = elimination.sign();
    if (width > 0) {
      substitute(view(a), Triangle::kUnitLower, b, n_, width);
      substitute(view(a), Triangle::kUpper, b, n_, width);
    }
    return true;
  }

  // Writes L and U, then a row with the order of the rows, and then a row of its sign.
  bool run_eliminate() const {
    Matrix<N> a = copy_of_matrix(results[0]);
    for (int64_t i = 0; i < n_; ++i) a[n_][i] = from_real<N>(splat<V>(i));
    Elimination<N> elimination(a, n_, {a[n_], 1}, 1);
    if (!elimination.run()) return false;
    std::fill_n(a[n_ + 1], n_, from_real<N>(elimination.sign()));
    return true;
  }

  bool solve_by_factors(Matrix<N> b, int64_t width) {
    triangles_ = reinterpret_cast<const N*>(p_.factors) + first_ * (n_ + 2) * n_;
    const N* order = triangles_ + n_ * n_;
    sign_ = real(order[n_]);
    if (std::isnan(sign_) || width == 0) return !std::isnan(sign_);
    Buffer memory = allocate(n_ * width * sizeof(N));
    Matrix<N> x{reinterpret_cast<N*>(memory.data()), width};
    View<N> a{triangles_, n_, p_.adjoint};
    auto moved = [&](int64_t i) { return static_cast<int64_t>(real(order[i])); };
    for (int64_t i = 0; i < n_; ++i) std::copy_n(b[p_.adjoint ? i : moved(i)], width, x[i]);
    substitute(a, p_.adjoint ? Triangle::kLower : Triangle::kUnitLower, x, n_, width);
    substitute(a, p_.adjoint ? Triangle::kUnitUpper : Triangle::kUpper, x, n_, width);
    for (int64_t i = 0; i < n_; ++i) std::copy_n(x[i], width, b[p_.adjoint ? moved(i) : i]);
    return true;
  }

  // A float32 counts exactly as far as any matrix has rows.
  bool run_lu() const {
    for (int64_t i = 0; i < n_; ++i) scratch[i] = from_real<N>(splat<V>(i));
    if (!Elimination<N>(copy_of_matrix(results[0]), n_, {scratch, 1}, 1).run()) return false;
    auto* order = reinterpret_cast<int64_t*>(p_.results[1]) + first_ * n_;
    for (int index = 0; index < present_; ++index) {
      for (int64_t i = 0; i < n_; ++i) *order++ = lane(real(scratch[i]), index);
    }
    return true;
  }

  Product determinant(int index) const {
    Product product{{lane(sign_, index), 0}};
    for (int64_t i = 0; i < n_; ++i) product.multiply(triangles_[i * (n_ + 1)], index);
    return product;
  }

  static void write(void* numbers, int64_t position, Complex<double> value) {
    R* to = static_cast<R*>(numbers) + position * (kIsComplex<N> ? 2 : 1);
    to[0] = static_cast<R>(value.re);
    if (kIsComplex<N>) to[1] = static_cast<R>(value.im);
  }

  bool run_determinant() {
    if (!solve({scratch, 0}, 0)) return false;
    for (int index = 0; index < present_; ++index) {
      Product product = determinant(index);
      auto [re, im] = product.mantissa;
      if (std::isnan(re)) return false;
      if (p_.routine == Routine::kDeterminant) {
        write(p_.results[0], first_ + index, product.scaled(product.exponent));
        continue;
      }
      double size = kIsComplex<N> ? std::hypot(re, im) : std::abs(re);
      write(p_.results[0], first_ + index, product.mantissa / size);
      write(p_.results[1], first_ + index, {std::log(size) + product.exponent * M_LN2, 0});
    }
    return true;
  }

  // The determinant times the transpose of the inverse.
  bool run_cofactors() {
    Matrix<N> x = result();
    set_identity(x, n_, n_);
    if (!solve(x, n_)) return false;
    N scale = from_real<N>(sign_);
    for (int64_t i = 0; i < n_; ++i) {
      scale = scale * triangles_[i * (n_ + 1)];
      if (!stands_out(magnitude(scale), V{})) return false;
    }
    V total{};
    for (int64_t i = 0; i < n_; ++i) {
      for (int64_t j = 0; j <= i; ++j) {
        N below = x[j][i] * scale, above = x[i][j] * scale;
        x[i][j] = below, x[j][i] = above;
        total += magnitude(below) + magnitude(above);
      }
    }
    return stands_out(total, V{});
  }

  bool run_qr() const {
    int64_t columns = p_.columns, kept = p_.full ? n_ : std::min(n_, columns);
    Matrix<N> a = copy_of_matrix(scratch), r{results[1], columns};
    if (!householder(a, n_, columns, {results[0], kept}, kept)) return false;
    for (int64_t i = 0; i < kept; ++i) {
      for (int64_t j = 0; j < columns; ++j) r[i][j] = j < i ? N{} : a[i][j];
    }
    return true;
  }

  const Problem& p_;
  int64_t n_, first_ = 0;
  int present_ = 1;
  const N* triangles_ = nullptr;
  V sign_{};
};
