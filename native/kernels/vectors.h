// Vectors of the processor's width, for code that is written once and compiled for each.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "processor.h"

// Vectors only pass between functions that are inlined into one, so no calling convention applies.
#pragma GCC diagnostic ignored "-Wpsabi"

namespace tapeflow {

template <class T, int kBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(kBytes)));
};

template <class V, class T>
V load(const T* from) {
  V vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class V, class T>
void store(const V& vector, T* to) {
  std::memcpy(to, &vector, sizeof vector);
}

template <class V>
constexpr int kLanes = sizeof(V) / sizeof(std::declval<V>()[0]);

// Lane i of the result is lane Pick::lane(i, lanes) of `a` followed by `b`.
template <class Pick, class V, int... i>
V shuffled(const V& a, const V& b, std::integer_sequence<int, i...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::lane(i, sizeof...(i))...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pick::lane(i, sizeof...(i))...});
#endif
}

template <class Pick, class V>
V shuffled(const V& a, const V& b) {
  return shuffled<Pick>(a, b, std::make_integer_sequence<int, kLanes<V>>());
}

// Takes lanes from two vectors in turn, from their lower or their upper halves.
template <int kHalf>
struct Zip {
  static constexpr int lane(int i, int lanes) { return kHalf * lanes / 2 + i / 2 + i % 2 * lanes; }
};

// Takes the even or the odd lanes.
template <int kFirst>
struct Unzip {
  static constexpr int lane(int i, int) { return 2 * i + kFirst; }
};

// Transposes a square of as many vectors as each has lanes.
template <class V>
void transpose(V* square) {
  constexpr int kHalf = kLanes<V> / 2;
#pragma GCC unroll 4
  for (int round = 1; round <= kHalf; round *= 2) {
    V zipped[2 * kHalf];
#pragma GCC unroll 8
    for (int i = 0; i < kHalf; ++i) {
      zipped[2 * i] = shuffled<Zip<0>>(square[i], square[i + kHalf]);
      zipped[2 * i + 1] = shuffled<Zip<1>>(square[i], square[i + kHalf]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < 2 * kHalf; ++i) square[i] = zipped[i];
  }
}

#ifdef __x86_64__
template <class T, class Job>
[[gnu::target(TAPEFLOW_AVX512), gnu::flatten]] void with_avx512(const Job& job, int64_t task) {
  job.template run<typename VectorOf<T, 64>::type>(task);
}

template <class T, class Job>
[[gnu::target(TAPEFLOW_AVX2), gnu::flatten]] void with_avx2(const Job& job, int64_t task) {
  job.template run<typename VectorOf<T, 32>::type>(task);
}
#endif

// Calls job.run<V>(task), compiled with all that it calls for vectors V of so many bytes of T.
// `bytes` comes from usable_vector_bytes.
template <class T, class Job>
void with_vectors([[maybe_unused]] int bytes, const Job& job, int64_t task) {
#ifdef __x86_64__
  if (bytes == 64) return with_avx512<T>(job, task);
  if (bytes == 32) return with_avx2<T>(job, task);
#endif
  job.template run<typename VectorOf<T, 16>::type>(task);
}

}  // namespace tapeflow
