// Runs a routine on a batch: small matrices a vector at a time, and others one by one.
//
// A file includes this once, inside a namespace of its own that defines kVectorBytes and
// kRegisters, and after batches_prelude.h. So each kind of processor gets its own code, and shares
// none by accident.

// clang-format off
#include "linalg/numbers.h"
#include "linalg/updates.h"
#include "linalg/factors.h"
#include "linalg/routines.h"
// clang-format on

// Moves `present` runs of `size` reals each to the lanes of `size` vectors. The last run also fills
// the lanes that are left.
template <class V, class R>
[[gnu::noinline]] void to_lanes(V* to, const R* from, int64_t size, int present) {
  constexpr int n = kLanesOf<V>;
  if (size < n) {  // Whole vectors would reach past the last run.
    R padded[n * n];
    std::copy_n(from, size * present, padded);
    std::fill_n(padded + size * present, n, R{});
    return transpose_square<V>(reinterpret_cast<R*>(to), n, padded, size, present, size);
  }
  for (int64_t next = 0; next < size; next += n) {
    int64_t at = std::min(next, size - n);
    transpose_square<V>(reinterpret_cast<R*>(to + at), n, from + at, size, present);
  }
}

template <class V, class R>
[[gnu::noinline]] void from_lanes(R* to, const V* from, int64_t size, int present) {
  constexpr int n = kLanesOf<V>;
  if (size < n) {  // Each run overwrites the excess of the one before.
    R padded[n * n];
    transpose_square<V>(padded, size, reinterpret_cast<const R*>(from), n, size, present);
    std::copy_n(padded, size * present, to);
    return;
  }
  for (int64_t next = 0; next < size; next += n) {
    int64_t at = std::min(next, size - n);
    transpose_square<V>(to + at, size, reinterpret_cast<const R*>(from + at), n, n, present);
  }
}

// Memory that is on the stack while it is small.
template <class N>
class Room {
 public:
  explicit Room(int64_t count) {
    if (count * sizeof(N) > sizeof(local_)) heap_ = allocate(count * sizeof(N));
  }
  N* data() { return reinterpret_cast<N*>(heap_.data() ? heap_.data() : local_); }

 private:
  alignas(64) char local_[16 << 10];
  Buffer heap_;
};

// Takes groups of matrices, each with as many as N has lanes.
template <class N>
bool run_groups(const Problem& p, const Extents& extents, int64_t begin, int64_t end) {
  using V = Real<N>;
  using R = Scalar<N>;
  constexpr int64_t kParts = sizeof(N) / sizeof(V), kLanes = kLanesOf<N>;
  const int64_t *in = extents.operands, *out = extents.results;
  Room<N> room(in[0] + in[1] + out[0] + out[1] + extents.scratch);
  N* operands[] = {room.data(), room.data() + in[0]};
  Example<N> example(p);
  std::copy_n(operands, kMostOperands, example.operands);
  example.results[0] = operands[1] + in[1];
  example.results[1] = example.results[0] + out[0];
  example.scratch = example.results[1] + out[1];
  for (int64_t first = begin * kLanes; first < end * kLanes; first += kLanes) {
    int present = std::min(kLanes, p.count - first);
    for (int i = 0; i < kMostOperands && in[i]; ++i) {
      const R* from = reinterpret_cast<const R*>(p.operands[i]) + first * in[i] * kParts;
      to_lanes(reinterpret_cast<V*>(operands[i]), from, in[i] * kParts, present);
    }
    if (!example.run(first, present)) return false;
    for (int i = 0; i < kMostResults && out[i]; ++i) {
      R* to = reinterpret_cast<R*>(p.results[i]) + first * out[i] * kParts;
      from_lanes(to, reinterpret_cast<V*>(example.results[i]), out[i] * kParts, present);
    }
  }
  return true;
}

template <class N>
bool run_each(const Problem& p, const Extents& extents, int64_t begin, int64_t end) {
  Room<N> room(extents.scratch);
  Example<N> example(p);
  example.scratch = room.data();
  for (int64_t index = begin; index < end; ++index) {
    for (int i = 0; i < kMostOperands; ++i) {
      example.operands[i] = reinterpret_cast<const N*>(p.operands[i]) + index * extents.operands[i];
    }
    for (int i = 0; i < kMostResults; ++i) {
      example.results[i] = reinterpret_cast<N*>(p.results[i]) + index * extents.results[i];
    }
    if (!example.run(index, 1)) return false;
  }
  return true;
}

// `One` is a number of one matrix, and `Many` has a lane for each of several.
template <class One, class Many>
bool run_batch(const Problem& p) {
  constexpr int64_t kLanes = kLanesOf<Many>;
  Extents extents(p);
  int64_t numbers = p.rows * std::max(p.columns, p.width);
  double work = static_cast<double>(numbers) * (p.rows + 8);
  // A lone matrix fills more of a vector with its own rows, the longer they are.
  bool fills_lanes = p.count * 8 >= std::min<int64_t>(std::max(p.rows, p.width) + 12, 8 * kLanes);
  if (p.rows <= kLeaf && numbers <= kLeaf * kLeaf && fills_lanes && !p.factors) {
    return all_shares((p.count + kLanes - 1) / kLanes, 4 * work, [&](int64_t begin, int64_t end) {
      return run_groups<Many>(p, extents, begin, end);
    });
  }
  // Each of a few large matrices can use all the threads. The results are the same either way.
  if (p.rows > 8 * kLeaf && p.count < 4 * thread_count() && p.count % thread_count() != 0) work = 0;
  return all_shares(p.count, work, [&](int64_t begin, int64_t end) {
    return run_each<One>(p, extents, begin, end);
  });
}

inline bool run(const Problem& p) {
  switch (p.element) {
    case Element::kFloat32:
      return run_batch<float, Vector<float>>(p);
    case Element::kFloat64:
      return run_batch<double, Vector<double>>(p);
    case Element::kComplex64:
      return run_batch<Complex<float>, Complex<Vector<float>>>(p);
    default:
      return run_batch<Complex<double>, Complex<Vector<double>>>(p);
  }
}
