// Fourier transforms along one axis. Signals are transformed a vector at a time, one in each lane.
// A signal that is long, or has too few beside it, is folded into a matrix, whose columns and then
// rows fill the lanes. Everything but the passes is written once for both: there V is a scalar.
#include <list>

#include "executor/pool.h"
#include "executor/program.h"
#include "kernels/fft_plan.h"
#include "kernels/vectors.h"

namespace tapeflow {
namespace {

constexpr int64_t kLongestInLanes = 4096;  // Longer signals, a vector of them, leave the cache.
constexpr int64_t kShortestMatrix = 256;
constexpr int64_t kParallelElements = 1 << 13;
constexpr size_t kMostPlans = 16;
constexpr int64_t kMostPlannedElements = 1 << 22;

thread_local Workspace workspace;

// What is done to each signal.
template <class T>
struct Transform {
  const FftPlan<T>* plan;
  int64_t length;
  bool real = false, inverse = false;
  const Complex<T>* half_roots = nullptr;  // Of `length`, if the plan is for half of it.

  int64_t spectrum_scalars() const { return 2 * (real ? length / 2 + 1 : length); }
  int64_t signal_scalars() const { return real ? length : 2 * length; }
  int64_t scalars_in() const { return inverse ? spectrum_scalars() : signal_scalars(); }
  int64_t scalars_out() const { return inverse ? signal_scalars() : spectrum_scalars(); }
  int64_t room() const { return plan->room + 1; }
};

// Takes one signal, or a vector of them, through a transform. The result is in `data`.
template <class T, class V>
class Transformer {
 public:
  Complex<V>*data, *spare;

  Transformer(char* memory, int64_t room, int vector_bytes)
      : data(reinterpret_cast<Complex<V>*>(memory)), spare(data + room), bytes_(vector_bytes) {}

  V* scalars() const { return reinterpret_cast<V*>(data); }

  // An inverse is the conjugate of the forward transform of the conjugate.
  void apply(const Transform<T>& job) {
    int64_t n = job.plan->length;
    bool halved = job.half_roots, widened = job.real && !halved;
    if (job.inverse && halved) {
      join_halves(n, job.half_roots);
    } else if (job.inverse) {
      widened ? mirror(n) : conjugate(n, 1);
    } else if (widened) {
      for (int64_t i = 0; i < n; ++i) spare[i] = {scalars()[i], V{}};
      std::swap(data, spare);
    }
    forward(*job.plan);
    if (job.inverse) conjugate(n, T(1.0 / job.length));
    if (job.inverse && widened) {
      for (int64_t i = 0; i < n; ++i) scalars()[i] = data[i].re;
    }
    if (!job.inverse && halved) split_halves(n, job.half_roots);
    if (!job.inverse && widened) data[0].im = V{};
  }

 private:
  // One loop serves both transforms of a convolution, so that the passes are inlined once.
  void forward(const FftPlan<T>& plan) {
    const Complex<T>*chirp = plan.chirp.data(), *spectrum = plan.chirp_spectrum.data();
    if (plan.padded) {
      for (int64_t i = 0; i < plan.length; ++i) data[i] = data[i] * chirp[i];
      std::fill(data + plan.length, data + plan.room, Complex<V>{});
    }
    for (bool last = !plan.padded;; last = true) {
      with_small_factors(plan.padded ? *plan.padded : plan);
      if (last) break;
      for (int64_t i = 0; i < plan.room; ++i) data[i] = (data[i] * spectrum[i]).conjugate();
    }
    if (plan.padded) {
      for (int64_t i = 0; i < plan.length; ++i) data[i] = data[i].conjugate() * chirp[i];
    }
  }

  void with_small_factors(const FftPlan<T>& plan);

  void conjugate(int64_t n, T scale) {
    for (int64_t i = 0; i < n; ++i) data[i] = data[i].conjugate().scaled(scale);
  }

  // The conjugate of a whole spectrum of odd length, from its first half.
  void mirror(int64_t n) {
    data[0].im = V{};
    for (int64_t k = 1; 2 * k < n; ++k) data[n - k] = data[k], data[k] = data[k].conjugate();
  }

  // A real signal was read as n complex numbers. Tells the spectra of its even and odd samples
  // apart by their symmetry, and combines them.
  void split_halves(int64_t n, const Complex<T>* roots) {
    Complex<V> first = data[0];
    data[0] = {first.re + first.im, V{}}, data[n] = {first.re - first.im, V{}};
    for (int64_t k = 1; 2 * k <= n; ++k) {
      Complex<V> a = data[k].scaled(T(0.5)), b = data[n - k].conjugate().scaled(T(0.5));
      Complex<V> even = a + b, odd = (a - b).turned() * roots[k];
      data[k] = even + odd, data[n - k] = (even - odd).conjugate();
    }
  }

  // Undoes `split_halves`, but for a factor of 2, and conjugates.
  void join_halves(int64_t n, const Complex<T>* roots) {
    data[0] = {data[0].re + data[n].re, data[n].re - data[0].re};
    for (int64_t k = 1; 2 * k <= n; ++k) {
      Complex<V> a = data[k].conjugate(), b = data[n - k];
      Complex<V> even = a + b, odd = (a - b).turned() * roots[k];
      data[k] = even + odd, data[n - k] = (even - odd).conjugate();
    }
  }

  int bytes_;
};

// Signals in memory: each is a row, or else a column of a matrix of complex numbers.
template <class T>
struct Signals {
  T* start;
  bool in_columns;
};

// Transforms `count` signals in each of `blocks`, a vector of them in each task.
template <class T>
struct Sweep {
  Transform<T> job;
  Signals<const T> from;
  Signals<T> to;
  int64_t blocks, count;
  const Complex<T>* twiddles = nullptr;  // Factors for the results, in columns.

  void run_all(int vector_bytes) const {
    int64_t lanes = vector_bytes / sizeof(T), groups = (count + lanes - 1) / lanes;
    bool parallel = blocks * count * job.length >= kParallelElements;
    int64_t total = blocks * groups, tasks = std::min<int64_t>(total, 16 * thread_count());
    parallel_for(tasks, parallel, [&](int64_t task) {
      for (int64_t i = total * task / tasks; i < total * (task + 1) / tasks; ++i) {
        with_vectors<T>(vector_bytes, *this, i);
      }
    });
  }

  template <class V>
  void run(int64_t task) const {
    int64_t groups = (count + kLanes<V> - 1) / kLanes<V>, block = task / groups;
    int64_t first = task % groups * kLanes<V>, used = std::min<int64_t>(kLanes<V>, count - first);
    Transformer<T, V> work(workspace.at_least(4 * job.room() * sizeof(V)), job.room(), sizeof(V));
    int64_t size = job.scalars_in();
    const T* source = from.start + block * count * size;
    if (from.in_columns) {
      for (int64_t i = 0; i < job.length; ++i) {
        work.data[i] = load_across<V>(source + 2 * (i * count + first), used);
      }
    } else {
      load_rows(source + first * size, size, used, work.scalars());
    }
    work.apply(job);
    size = job.scalars_out();
    T* target = to.start + block * count * size;
    if (!to.in_columns) return store_rows(work.scalars(), target + first * size, size, used);
    for (int64_t i = 0; i < job.length; ++i) {
      Complex<V> z = work.data[i];
      if (twiddles) z = z * load_across<V>(&twiddles[i * count + first].re, used);
      store_across(z, target + 2 * (i * count + first), used);
    }
  }

  template <class V>
  static Complex<V> load_across(const T* from, int64_t used) {
    T padded[2 * kLanes<V>];
    if (used < kLanes<V>) {
      std::fill_n(padded, 2 * kLanes<V>, 0), std::copy_n(from, 2 * used, padded);
      from = padded;
    }
    V low = load<V>(from), high = load<V>(from + kLanes<V>);
    return {shuffled<Unzip<0>>(low, high), shuffled<Unzip<1>>(low, high)};
  }

  template <class V>
  static void store_across(const Complex<V>& z, T* to, int64_t used) {
    T padded[2 * kLanes<V>], *whole = used < kLanes<V> ? padded : to;
    store(shuffled<Zip<0>>(z.re, z.im), whole);
    store(shuffled<Zip<1>>(z.re, z.im), whole + kLanes<V>);
    if (used < kLanes<V>) std::copy_n(padded, 2 * used, to);
  }

  // Fetches from the next vector of signals, which the processor would not foresee. There may be
  // none.
  static void prefetch(const T* start, int64_t offset) {
    __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(start) + offset * sizeof(T)), 0, 2);
  }

  // Spare lanes repeat the last row, and the last square moves back to end with the rows.
  template <class V>
  static void load_rows(const T* from, int64_t size, int64_t used, V* to) {
    const T* rows[kLanes<V>];
    for (int64_t j = 0; j < kLanes<V>; ++j) rows[j] = from + std::min(j, used - 1) * size;
    if (size < kLanes<V>) {
      for (int64_t i = 0; i < size; ++i) {
        for (int j = 0; j < kLanes<V>; ++j) to[i][j] = rows[j][i];
      }
      return;
    }
    for (int64_t next = 0; next < size; next += kLanes<V>) {
      int64_t i = std::min(next, size - kLanes<V>);
      V square[kLanes<V>];
      for (int j = 0; j < kLanes<V>; ++j) {
        square[j] = load<V>(rows[j] + i);
        prefetch(from, (size + i + j) * kLanes<V>);
      }
      transpose(square);
      for (int j = 0; j < kLanes<V>; ++j) to[i + j] = square[j];
    }
  }

  template <class V>
  static void store_rows(const V* from, T* to, int64_t size, int64_t used) {
    if (size < kLanes<V>) {
      for (int64_t j = 0; j < used; ++j) {
        for (int64_t i = 0; i < size; ++i) to[j * size + i] = from[i][j];
      }
      return;
    }
    for (int64_t next = 0; next < size; next += kLanes<V>) {
      int64_t i = std::min(next, size - kLanes<V>);
      V square[kLanes<V>];
      for (int j = 0; j < kLanes<V>; ++j) square[j] = from[i + j];
      transpose(square);
      for (int j = 0; j < kLanes<V>; ++j) {
        if (j < used) store(square[j], to + j * size + i);
        prefetch(to, (size + i + j) * kLanes<V>);
      }
    }
  }
};

template <class T, class V>
void Transformer<T, V>::with_small_factors(const FftPlan<T>& plan) {
  if constexpr (std::is_same_v<T, V>) {
    int64_t height = plan.columns->length, width = plan.rows->length;
    T *signal = scalars(), *matrix = reinterpret_cast<T*>(spare);
    Transform<T> down{plan.columns.get(), height}, along{plan.rows.get(), width};
    Sweep<T>{down, {signal, true}, {matrix, true}, 1, width, plan.twiddles.data()}.run_all(bytes_);
    Sweep<T>{along, {matrix, false}, {signal, true}, 1, height}.run_all(bytes_);
  } else {
    run_passes(data, spare, plan.length, plan.radices, plan.roots.data());
  }
}

// Transforms the signals of a sweep one by one, each as a matrix.
template <class T>
void run_as_matrices(const Sweep<T>& sweep, int vector_bytes) {
  const Transform<T>& job = sweep.job;
  int64_t total = sweep.blocks * sweep.count, in = job.scalars_in(), out = job.scalars_out();
  parallel_for(total, total >= 2 * thread_count(), [&](int64_t signal) {
    Buffer memory = allocate(2 * job.room() * sizeof(Complex<T>));
    Transformer<T, T> work(memory.data(), job.room(), vector_bytes);
    if (!sweep.from.in_columns) {
      std::copy_n(sweep.from.start + signal * in, in, work.scalars());
      work.apply(job);
      std::copy_n(work.scalars(), out, sweep.to.start + signal * out);
      return;
    }
    int64_t step = sweep.count, first = signal / step * step * job.length + signal % step;
    auto* from = reinterpret_cast<const Complex<T>*>(sweep.from.start) + first;
    auto* to = reinterpret_cast<Complex<T>*>(sweep.to.start) + first;
    for (int64_t i = 0; i < job.length; ++i) work.data[i] = from[i * step];
    work.apply(job);
    for (int64_t i = 0; i < job.length; ++i) to[i * step] = work.data[i];
  });
}

// The tables for signals of one length. A real signal of even length is `halved` into a complex
// one.
template <class T>
struct Tables {
  int64_t length;
  bool halved, as_matrix;
  int vector_bytes;
  FftPlan<T> plan;
  Table<T> half_roots;

  Tables(int64_t length, bool halved, bool as_matrix, int vector_bytes)
      : length(length),
        halved(halved),
        as_matrix(as_matrix),
        vector_bytes(vector_bytes),
        plan(halved ? length / 2 : length, as_matrix) {
    if (halved) half_roots = Table<T>(length / 4 + 1, RootsOfUnity<T>(length));
    if (!plan.padded) return;
    // The inverse transform of the chirp brings the scale that the convolution needs.
    Complex<T>* chirp = plan.chirp_spectrum.data();
    for (int64_t i = 0; i < plan.room; ++i) chirp[i] = chirp[i].conjugate();
    run({{plan.padded.get(), plan.room, false, true},
         {&chirp->re, false},
         {&chirp->re, false},
         1,
         1});
    for (int64_t i = 0; i < plan.room; ++i) chirp[i] = chirp[i].conjugate();
  }

  void run(const Sweep<T>& sweep) const {
    as_matrix ? run_as_matrices(sweep, vector_bytes) : sweep.run_all(vector_bytes);
  }

  // Each thread that starts transforms keeps the tables that it used last, so none needs a lock.
  static const Tables& cached(int64_t length, bool halved, bool as_matrix, int vector_bytes) {
    thread_local std::list<Tables> recent;
    auto found = std::find_if(recent.begin(), recent.end(), [&](const Tables& t) {
      return t.length == length && t.halved == halved && t.as_matrix == as_matrix &&
             t.vector_bytes == vector_bytes;
    });
    if (found != recent.end()) {
      recent.splice(recent.begin(), recent, found);
      return recent.front();
    }
    recent.emplace_front(length, halved, as_matrix, vector_bytes);
    int64_t others = -recent.front().plan.room;
    for (const Tables& tables : recent) others += tables.plan.room;
    for (; recent.size() > kMostPlans || others > kMostPlannedElements; recent.pop_back()) {
      others -= recent.back().plan.room;
    }
    return recent.front();
  }
};

// ("fft32" or "fft64", place, result slot, batch, lengths, real, inverse, vector bytes): transforms
// over the last axes. No size is 0.
template <class T>
class Fourier : public SelfContained {
 public:
  explicit Fourier(PyObject* args) {
    long long slot, offset;
    PyObject* lengths;
    check(PyArg_ParseTuple(args, "(LL)LLOppi", &slot, &offset, &result_, &batch_, &lengths, &real_,
                           &inverse_, &vector_bytes_));
    source_ = {slot, offset}, lengths_ = to_ints(lengths);
    vector_bytes_ = usable_vector_bytes(vector_bytes_);
  }

  // The last axis is the one that may be real, so an inverse takes it last and a forward one first.
  void run(Buffer* slots) const override {
    int64_t last = lengths_.back(), rows = batch_, frequencies = real_ ? last / 2 + 1 : last;
    for (size_t axis = 0; axis + 1 < lengths_.size(); ++axis) rows *= lengths_[axis];
    size_t spectrum_bytes = rows * frequencies * sizeof(Complex<T>);
    bool gives_reals = real_ && inverse_;
    Buffer result = allocate(gives_reals ? rows * last * sizeof(T) : spectrum_bytes);
    Buffer spectrum = gives_reals && lengths_.size() > 1 ? allocate(spectrum_bytes) : result;
    auto* from = reinterpret_cast<const T*>(source_.in(slots));
    auto along = [&](int64_t outer, int64_t length, int64_t inner, bool real, const Buffer& to) {
      along_axis(from, reinterpret_cast<T*>(to.data()), outer, length, inner, real);
      from = reinterpret_cast<const T*>(to.data());
    };
    if (!gives_reals) along(rows, last, 1, real_, result);
    int64_t outer = rows, inner = frequencies;
    for (size_t axis = lengths_.size() - 1; axis-- > 0; inner *= lengths_[axis]) {
      outer /= lengths_[axis];
      along(outer, lengths_[axis], inner, false, spectrum);
    }
    if (gives_reals) along(rows, last, 1, true, result);
    slots[result_] = std::move(result);
  }

 private:
  void along_axis(const T* from, T* to, int64_t outer, int64_t length, int64_t inner,
                  bool real) const {
    bool halved = real && length % 2 == 0, in_columns = inner > 1;
    int64_t blocks = in_columns ? outer : 1, count = in_columns ? inner : outer;
    int64_t points = halved ? length / 2 : length, lanes = vector_bytes_ / sizeof(T);
    bool as_matrix = points > kLongestInLanes || (points >= kShortestMatrix && 3 * count <= lanes);
    const Tables<T>& tables = Tables<T>::cached(length, halved, as_matrix, vector_bytes_);
    Transform<T> job{&tables.plan, length, real, bool(inverse_), tables.half_roots.data()};
    tables.run({job, {from, in_columns}, {to, in_columns}, blocks, count});
  }

  Place source_;
  long long result_, batch_;
  std::vector<int64_t> lengths_;
  int real_, inverse_, vector_bytes_;
};

InstructionKind<Fourier<float>> fft32("fft32");
InstructionKind<Fourier<double>> fft64("fft64");

}  // namespace
}  // namespace tapeflow
