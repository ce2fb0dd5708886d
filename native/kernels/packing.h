// Copying an operand of a matrix product into the panels that a tile kernel reads. Elements are
// found through two tables of offsets: `across` a panel, and `along` the summed axis.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "processor.h"

namespace tapeflow {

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
  for (; i + 8 <= count; i += 8) Vector<T, 8>::copy(to + i, from + i);
  if (i + 4 <= count) Vector<T, 4>::copy(to + i, from + i), i += 4;
  if (i + 2 <= count) Vector<T, 2>::copy(to + i, from + i), i += 2;
  if (i < count) to[i] = from[i];
}

// Writes to[k * width + i] = from[across[i] + k] for four of each.
template <class T>
void transpose_block(T* to, int64_t width, const T* from, const int64_t* across) {
  using Quad = typename Vector<T, 4>::Type;
  auto row = [&](int i) -> const Quad& { return *reinterpret_cast<const Quad*>(from + across[i]); };
  auto interleave = [](const Quad& x, const Quad& y, Quad& low, Quad& high) {
    Quad a = x, b = y;
    low = Quad{a[0], b[0], a[1], b[1]}, high = Quad{a[2], b[2], a[3], b[3]};
  };
  auto column = [&](int k) -> Quad& { return *reinterpret_cast<Quad*>(to + k * width); };
  Quad even[2], odd[2];
  interleave(row(0), row(2), even[0], even[1]);
  interleave(row(1), row(3), odd[0], odd[1]);
  interleave(even[0], odd[0], column(0), column(1));
  interleave(even[1], odd[1], column(2), column(3));
}

// Packs one panel as [depth][width], with zeros past `count`.
template <class T>
void pack_panel(T* to, int64_t width, const T* from, const int64_t* across, int64_t count,
                const int64_t* along, int64_t depth) {
  if (count < width) std::fill_n(to, depth * width, T());
  if (adjacent(across, count)) {
    for (int64_t k = 0; k < depth; ++k)
      copy_short(to + k * width, from + *across + along[k], count);
    return;
  }
  // Each row is followed for some lines at a time: rows that are a multiple of a page apart would
  // push each other out of the cache if they all advanced together.
  constexpr int64_t kStretch = 64;
  for (int64_t k = 0, steps; k < depth; k += steps) {
    steps = adjacent_count(along + k, std::min(kStretch, depth - k)) / 4 * 4;
    int64_t i = 0;
    for (; steps && i + 4 <= count; i += 4) {
      for (int64_t step = 0; step < steps; step += 4) {
        const T* source = from + along[k] + step;
        // The same rows come next in the following stretch.
        __builtin_prefetch(source - step % 16 + across[i + step / 4 % 4] + 2 * kStretch, 0, 2);
        transpose_block(to + (k + step) * width + i, width, source, across + i);
      }
    }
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
template <class T>
void pack_panels(T* to, int64_t width, const T* from, const int64_t* across, int64_t count,
                 const int64_t* along, int64_t depth) {
  for (int64_t i = 0, run; i < count; i += run) {
    run = adjacent_count(across + i, count - i) / width * width;
    auto rows = [&](auto w) { pack_rows(to + i * depth, w, from + across[i], run, along, depth); };
    if (!run) {
      run = std::min(width, count - i);
      pack_panel(to + i * depth, width, from, across + i, run, along, depth);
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

#ifdef __x86_64__
// The same code in wider vectors than the module as a whole may count on.
template <auto kFunction, class... Arguments>
[[gnu::target(TAPEFLOW_AVX2), gnu::flatten]] void with_avx2(Arguments... arguments) {
  kFunction(arguments...);
}
#endif

template <auto kFunction, class... Arguments>
void in_wide_vectors(Arguments... arguments) {
#ifdef __x86_64__
  if (usable_vector_bytes(32) == 32) return with_avx2<kFunction>(arguments...);
#endif
  kFunction(arguments...);
}

template <class T>
void pack(T* to, int64_t width, const T* from, const int64_t* across, int64_t count,
          const int64_t* along, int64_t depth) {
  in_wide_vectors<pack_panels<T>>(to, width, from, across, count, along, depth);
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
    return in_wide_vectors<join_rows>(to, width, panels, (count + width - 1) / width, depth);
  }
  auto* halved = static_cast<int64_t*>(scratch);
  for (int64_t i = 0; i < count; ++i) halved[i] = across[i] / 2;
  for (int64_t k = 0; k < depth / 2; ++k) halved[count + k] = along[2 * k] / 2;
  pack(to, width, reinterpret_cast<const uint32_t*>(from), halved, count, halved + count,
       depth / 2);
}

}  // namespace tapeflow
