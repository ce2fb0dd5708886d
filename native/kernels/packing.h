// Copying an operand of a matrix product into the panels that a tile kernel reads. Elements are
// found through two tables of offsets: `across` a panel, and `along` the summed axis.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "kernels/gemm_plan.h"
#include "kernels/vectors.h"

namespace tapeflow {

// Each row is followed for so many elements at a time: rows that are a multiple of a page apart
// would push each other out of the cache if they all advanced together.
constexpr int64_t kStretch = 64;

// How many of the offsets, from the first on, are consecutive.
inline int64_t adjacent_count(const int64_t* offsets, int64_t count) {
  int64_t i = 1;
  while (i < count && offsets[i] == offsets[0] + i) ++i;
  return i;
}

inline bool adjacent(const int64_t* offsets, int64_t count) {
  return adjacent_count(offsets, count) == count;
}

// Aligned like its elements, so that it can lie anywhere in an array of them.
template <class T, int kCount>
struct Vector {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T)), aligned(sizeof(T)), may_alias));

  [[gnu::always_inline]] static void copy(T* to, const T* from) {
    *reinterpret_cast<Type*>(to) = *reinterpret_cast<const Type*>(from);
  }
};

// Copies in pieces of a fixed size, which are vector moves.
template <class T>
[[gnu::always_inline]] inline void copy_short(T* to, const T* from, int64_t count) {
  int64_t i = 0;
  for (; i + 16 <= count; i += 16) Vector<T, 16>::copy(to + i, from + i);
  if (i + 8 <= count) Vector<T, 8>::copy(to + i, from + i), i += 8;
  if (i + 4 <= count) Vector<T, 4>::copy(to + i, from + i), i += 4;
  if (i + 2 <= count) Vector<T, 2>::copy(to + i, from + i), i += 2;
  if (i < count) to[i] = from[i];
}

// Writes to[k * width + i] = from[across[i] + k] for `steps` of k, which is a multiple of four,
// in squares of `kSide` and then in smaller ones. Returns how many of i that covered.
template <int kSide, class T>
int64_t transpose_squares(T* to, int64_t width, const T* from, const int64_t* across, int64_t count,
                          int64_t steps) {
  using V = typename VectorOf<T, kSide * sizeof(T)>::type;
  constexpr int64_t kLine = 64 / sizeof(T);
  int64_t i = 0;
  for (; steps >= kSide && i + kSide <= count; i += kSide) {
    for (int64_t step = 0; step < steps; step += kSide) {
      int64_t k = std::min(step, steps - kSide);  // The last square may overlap the one before.
      V square[kSide];
#pragma GCC unroll 16
      for (int j = 0; j < kSide; ++j) {
        square[j] = load<V>(from + across[i + j] + k);
        // The same rows come next in the following stretch.
        if (step % kLine == 0) __builtin_prefetch(from + across[i + j] + k + 2 * kStretch, 0, 2);
      }
      transpose(square);
#pragma GCC unroll 16
      for (int j = 0; j < kSide; ++j) store(square[j], to + (k + j) * width + i);
    }
  }
  if constexpr (kSide > 4)
    i += transpose_squares<kSide / 2>(to + i, width, from, across + i, count - i, steps);
  return i;
}

// Packs one panel as [depth][width], with zeros past `count`.
template <int kSide, class T>
void pack_panel(T* to, int64_t width, const T* from, const int64_t* across, int64_t count,
                const int64_t* along, int64_t depth) {
  if (count < width) std::fill_n(to, depth * width, T());
  if (adjacent(across, count)) {
    for (int64_t k = 0; k < depth; ++k)
      copy_short(to + k * width, from + *across + along[k], count);
    return;
  }
  for (int64_t k = 0, steps; k < depth; k += steps) {
    steps = adjacent_count(along + k, std::min(kStretch, depth - k)) / 4 * 4;
    int64_t i =
        transpose_squares<kSide>(to + k * width, width, from + along[k], across, count, steps);
    steps = std::max<int64_t>(steps, 1);
    for (int64_t step = k; i < count && step < k + steps; ++step) {
      for (int64_t j = i; j < count; ++j) to[step * width + j] = from[across[j] + along[step]];
    }
  }
}

// Packs whole panels of a source whose rows are contiguous. `Width` is a constant for the common
// widths. A few rows go together, so that each visit to a narrow panel fills whole lines of it.
template <class T, class Width>
void pack_rows(T* to, Width width, const T* from, int64_t count, const int64_t* along,
               int64_t depth) {
  // Rows are far apart, so the processor does not see them coming. Fetch about 4 KB ahead.
  int64_t together = width < 16 ? 8 : 1, lead = std::max<int64_t>(2 * together, 1024 / count);
  for (int64_t first = 0; first < depth; first += together) {
    int64_t last = std::min(first + together, depth);
    for (int64_t k = first + lead; k < std::min(last + lead, depth); ++k) {
      for (int64_t i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(from + along[k] + i);
    }
    for (int64_t i = 0; i < count; i += width) {
      T* panel = to + i * depth;
      for (int64_t k = first; k < last; ++k)
        copy_short(panel + k * width, from + along[k] + i, width);
    }
  }
}

template <int64_t kWidth>
constexpr std::integral_constant<int64_t, kWidth> fixed;

// Packs consecutive panels.
template <int kSide, class T>
void pack_panels(T* to, int64_t width, const T* from, const int64_t* across, int64_t count,
                 const int64_t* along, int64_t depth) {
  for (int64_t i = 0, run; i < count; i += run) {
    run = adjacent_count(across + i, count - i) / width * width;
    auto rows = [&](auto w) { pack_rows(to + i * depth, w, from + across[i], run, along, depth); };
    if (!run) {
      run = std::min(width, count - i);
      pack_panel<kSide>(to + i * depth, width, from, across + i, run, along, depth);
    } else if (width == 4) {
      rows(fixed<4>);
    } else if (width == 6) {
      rows(fixed<6>);
    } else if (width == 8) {
      rows(fixed<8>);
    } else if (width == 16) {
      rows(fixed<16>);
    } else if (width == 24) {
      rows(fixed<24>);
    } else if (width == 64) {
      rows(fixed<64>);
    } else {
      rows(width);
    }
  }
}

// Joins the rows of 16-bit panels two by two, so that each element holds a pair. An odd row out is
// joined with zeros.
inline void join_rows(uint32_t* to, int64_t width, const uint16_t* from, int64_t panels,
                      int64_t depth) {
  for (int64_t panel = 0; panel < panels; ++panel) {
    for (int64_t k = 1; k < depth; k += 2, from += 2 * width, to += width) {
      for (int64_t i = 0; i < width; ++i) to[i] = from[i] | uint32_t(from[width + i]) << 16;
    }
    if (depth % 2) to = std::copy_n(from, width, to), from += width;
  }
}

template <class Visit>
struct VectorJob {
  const Visit& visit;
  template <class V>
  void run(int64_t) const {
    visit(static_cast<V*>(nullptr));
  }
};

// Calls `visit` with a null pointer to the widest vector of T, in code that is compiled for that.
template <class T, class Visit>
void in_wide_vectors(const Visit& visit) {
  with_vectors<T>(usable_vector_bytes(64), VectorJob<Visit>{visit}, 0);
}

template <class T>
void pack(T* to, int64_t width, const T* from, const int64_t* across, int64_t count,
          const int64_t* along, int64_t depth) {
  in_wide_vectors<T>([&](auto* vector) {
    // Shuffles of 16-bit lanes are quick only within 16 bytes.
    constexpr int kSide = sizeof(T) == 2 ? 8 : std::max<int>(4, sizeof(*vector) / sizeof(T));
    pack_panels<kSide>(to, width, from, across, count, along, depth);
  });
}

// Whether each pair along the summed axis is an aligned word of 32 bits.
inline bool are_words(const uint16_t* from, const int64_t* across, int64_t count,
                      const int64_t* along, int64_t depth) {
  int64_t odd = depth | reinterpret_cast<intptr_t>(from) / 2;
  for (int64_t i = 0; i < count; ++i) odd |= across[i];
  for (int64_t k = 1; k < depth; k += 2) odd |= along[k - 1] | (along[k] != along[k - 1] + 1);
  return odd % 2 == 0;
}

// Packs 16-bit elements as [panel][pair][width] words. `scratch` has room for all of them, and for
// a copy of both tables.
inline void pack_pairs(uint32_t* to, int64_t width, const uint16_t* from, const int64_t* across,
                       int64_t count, const int64_t* along, int64_t depth, void* scratch) {
  if (!count) return;
  if (!are_words(from, across, count, along, depth)) {
    auto* panels = static_cast<uint16_t*>(scratch);
    pack(panels, width, from, across, count, along, depth);
    int64_t whole = ceil_div(count, width);
    return in_wide_vectors<uint32_t>([&](auto*) { join_rows(to, width, panels, whole, depth); });
  }
  auto* halved = static_cast<int64_t*>(scratch);
  for (int64_t i = 0; i < count; ++i) halved[i] = across[i] / 2;
  for (int64_t k = 0; k < depth / 2; ++k) halved[count + k] = along[2 * k] / 2;
  pack(to, width, reinterpret_cast<const uint32_t*>(from), halved, count, halved + count,
       depth / 2);
}

}  // namespace tapeflow
