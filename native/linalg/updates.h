// C -= A B on windows of matrices, which is nearly all the work of a large factorization. Part of
// batches.h.
//
// A complex product runs as a real one of twice the depth and width: the real part of an element
// of A multiplies a row of B, and its imaginary part multiplies i times that row.

template <class N>
class Update {
 public:
  // With `upper`, what lies below the diagonal of C is left alone.
  Update(Matrix<N> c, View<N> a, Matrix<N> b, int64_t depth, bool upper)
      : c_(c), a_(a), b_(b), depth_(depth), upper_(upper) {}

  // Threads share rectangles of C. Every sum runs in the same order however they are cut.
  [[gnu::noinline]] void run(int64_t rows, int64_t columns) const {
    bool shared = static_cast<double>(rows) * columns * depth_ >= 16 * kTaskWork;
    int64_t tasks = shared && thread_count() > 1 ? thread_count() * (upper_ ? 4 : 1) : 1;
    int64_t down = 1, across = ceil_div(columns, kWidestTask);
    while (down * across < tasks) rows* across >= columns* down ? ++down : ++across;
    int64_t height = round_up(ceil_div(rows, down), kRows);
    int64_t width = round_up(ceil_div(columns, across), kPanel);
    parallel_for(down * across, shared, [&](int64_t task) {
      int64_t row = task % down * height, column = task / down * width;
      int64_t last_column = std::min(column + width, columns);
      int64_t last_row = std::min(row + height, upper_ ? last_column : rows);
      if (row < last_row && column < last_column) rectangle(row, last_row, column, last_column);
    });
  }

 private:
  using R = Scalar<N>;
  using V = Vector<R>;
  static constexpr int64_t kParts = sizeof(N) / sizeof(R), kLanes = kLanesOf<V>;
  // The sums of a tile fill the registers.
  static constexpr int kRows = 6, kVectors = kRegisters / 8;
  // In numbers. The rows of a tile of A stay in the first cache, and a block of B in the second.
  static constexpr int64_t kPanel = kVectors * kLanes / kParts, kDepth = 256 / kParts;
  static constexpr int64_t kBlockRows = 8 * kRows, kWidestTask = 2048 / sizeof(N);
  static constexpr int64_t kStrideOfA = kDepth + 64 / sizeof(N);

  static int64_t ceil_div(int64_t n, int64_t unit) { return (n + unit - 1) / unit; }
  static int64_t round_up(int64_t n, int64_t unit) { return ceil_div(n, unit) * unit; }

  void rectangle(int64_t first_row, int64_t last_row, int64_t column, int64_t last_column) const {
    int64_t columns = last_column - column, most = std::min(depth_, kDepth) * kParts;
    Buffer memory =
        allocate((kBlockRows * kStrideOfA + most * round_up(columns, kPanel)) * sizeof(N));
    Matrix<N> a{reinterpret_cast<N*>(memory.data()), kStrideOfA};
    N* b = a[kBlockRows];
    for (int64_t k = 0; k < depth_; k += kDepth) {
      int64_t depth = std::min(kDepth, depth_ - k);
      pack_b(b, b_.from(k, column), depth, columns);
      for (int64_t block = first_row; block < last_row; block += kBlockRows) {
        int64_t rows = std::min(kBlockRows, last_row - block);
        pack_a(a, a_.from(block, k), rows, depth);
        for (int64_t i = 0; i < rows; i += kRows) {
          for (int64_t j = 0; j < columns; j += kPanel) {
            tile(a[i], b + j * depth * kParts, depth, block + i, column + j,
                 std::min<int64_t>(kRows, rows - i), std::min(kPanel, columns - j));
          }
        }
      }
    }
  }

  // Rows of zeros complete the last tile.
  static void pack_a(Matrix<N> to, View<N> a, int64_t rows, int64_t depth) {
    if (a.adjoint) copy_adjoint(to, {a.data, a.stride, false}, depth, rows);
    for (int64_t i = 0; !a.adjoint && i < rows; ++i) std::copy_n(a.from(i, 0).data, depth, to[i]);
    for (int64_t i = rows; i % kRows != 0; ++i) std::fill_n(to[i], depth, N{});
  }

  // Into panels that are as wide as a tile. Zeros complete the last.
  static void pack_b(N* to, Matrix<N> b, int64_t depth, int64_t columns) {
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t j = 0; j < columns; j += kPanel) {
        N* row = to + (j * depth + k * kPanel) * kParts;
        if (j + kPanel <= columns) {
          std::memcpy(row, b[k] + j, kPanel * sizeof(N));
        } else {
          std::memset(row, 0, kPanel * sizeof(N));
          std::copy_n(b[k] + j, columns - j, row);
        }
        if constexpr (kIsComplex<N>) {
          for (int64_t i = 0; i < kPanel; ++i) row[kPanel + i] = {-row[i].im, row[i].re};
        }
      }
    }
  }

  // A tile that an edge or the diagonal cuts goes by way of a copy.
  void tile(const N* a, const N* b, int64_t depth, int64_t row, int64_t column, int64_t rows,
            int64_t columns) const {
    if (upper_ && column + columns <= row) return;
    int64_t vectors = columns * kParts <= kLanes ? 1 : columns * 2 <= kPanel ? 2 : kVectors;
    auto subtract = vectors == 1   ? subtract_tile<1>
                    : vectors == 2 ? subtract_tile<2>
                                   : subtract_tile<kVectors>;
    bool is_whole = rows == kRows && columns * kParts == vectors * kLanes;
    if (is_whole && !(upper_ && column < row + kRows)) {
      return subtract(c_.from(row, column), a, b, depth);
    }
    N staged[kRows * kPanel] = {};
    subtract({staged, kPanel}, a, b, depth);
    for (int64_t i = 0; i < rows; ++i) {
      N *to = c_[row + i] + column, *from = staged + i * kPanel;
      int64_t first = upper_ ? std::max<int64_t>(row + i - column, 0) : 0;
      for (int64_t j = first; j < columns; ++j) to[j] = to[j] + from[j];
    }
  }

  template <int kCount>
  [[gnu::noinline]] static void subtract_tile(Matrix<N> c, const N* a, const N* b, int64_t depth) {
    auto *left = reinterpret_cast<const R*>(a), *right = reinterpret_cast<const R*>(b);
    V sums[kRows * kCount], row[kCount];
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kCount; ++i) {
      sums[i] = V{};
      __builtin_prefetch(c[i / kCount] + i % kCount * kLanes / kParts);
    }
    for (int64_t k = 0; k < depth * kParts; ++k, right += kVectors * kLanes) {
#pragma GCC unroll 4
      for (int j = 0; j < kCount; ++j) std::memcpy(&row[j], right + j * kLanes, sizeof(V));
#pragma GCC unroll 24
      for (int i = 0; i < kRows * kCount; ++i) {
        sums[i] += left[i / kCount * kStrideOfA * kParts + k] * row[i % kCount];
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kCount; ++i) {
      R* to = reinterpret_cast<R*>(c[i / kCount]) + i % kCount * kLanes;
      V old;
      std::memcpy(&old, to, sizeof(V));
      old -= sums[i];
      std::memcpy(to, &old, sizeof(V));
    }
  }

  Matrix<N> c_;
  View<N> a_;
  Matrix<N> b_;
  int64_t depth_;
  bool upper_;
};

// y -= A x for reals. It reads each element of A once, so packing would not pay.
template <class R>
[[gnu::noinline]] void subtract_image(R* y, View<R> a, const R* x, int64_t rows, int64_t depth) {
  if (a.adjoint) {
    for (int64_t k = 0; k < depth; ++k) {
      const R *column = a.from(0, k).data, weight = x[k];
      for (int64_t i = 0; i < rows; ++i) y[i] -= weight * column[i];
    }
    return;
  }
  using V = Vector<R>;
  for (int64_t i = 0; i < rows; ++i) {
    const R* row = a.from(i, 0).data;
    V sums{}, left, right;
    int64_t k = 0;
    for (; k + kLanesOf<V> <= depth; k += kLanesOf<V>) {
      std::memcpy(&left, row + k, sizeof(V)), std::memcpy(&right, x + k, sizeof(V));
      sums += left * right;
    }
    R sum = 0;
    for (; k < depth; ++k) sum += row[k] * x[k];
    for (int j = 0; j < kLanesOf<V>; ++j) sum += sums[j];
    y[i] -= sum;
  }
}

template <class N>
void subtract_product(Matrix<N> c, View<N> a, Matrix<N> b, int64_t rows, int64_t columns,
                      int64_t depth, bool upper = false) {
  if constexpr (!kIsComplex<N>) {
    if (c.stride == 1 && b.stride == 1) return subtract_image(c.data, a, b.data, rows, depth);
  }
  Update<N>(c, a, b, depth, upper).run(rows, columns);
}
