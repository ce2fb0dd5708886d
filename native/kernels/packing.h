// Copying an operand of a matrix product into the panels that a tile kernel reads. Elements are
// found through two tables of offsets: `across` a panel, and `along` the summed axis.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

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

// Copies in pieces of a fixed size, which the compiler turns into vector moves.
template <class T>
[[gnu::always_inline]] inline void copy_short(T* to, const T* from, int64_t count) {
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) std::memcpy(to + i, from + i, 8 * sizeof(T));
  if (i + 4 <= count) std::memcpy(to + i, from + i, 4 * sizeof(T)), i += 4;
  if (i + 2 <= count) std::memcpy(to + i, from + i, 2 * sizeof(T)), i += 2;
  if (i < count) to[i] = from[i];
}

// Writes to[k * width + i] = from[across[i] + along[k]] for four of each, where k is contiguous.
template <class T>
void transpose_block(T* to, int64_t width, const T* from, const int64_t* across) {
  typedef T Quad __attribute__((vector_size(4 * sizeof(T)), aligned(sizeof(T))));
  Quad r[4];
  for (int i = 0; i < 4; ++i) r[i] = *reinterpret_cast<const Quad*>(from + across[i]);
  for (int k = 0; k < 4; ++k) {
    *reinterpret_cast<Quad*>(to + k * width) = Quad{r[0][k], r[1][k], r[2][k], r[3][k]};
  }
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
  for (int64_t k = 0; k < depth;) {
    int64_t i = 0, steps = k + 4 <= depth && adjacent(along + k, 4) ? 4 : 1;
    for (; steps == 4 && i + 4 <= count; i += 4) {
      transpose_block(to + k * width + i, width, from + along[k], across + i);
    }
    for (int64_t end = k + steps; k < end; ++k) {
      for (int64_t j = i; j < count; ++j) to[k * width + j] = from[across[j] + along[k]];
    }
  }
}

// Packs whole panels of a source whose rows are contiguous, reading a row at a time. `Width` is
// a constant for the common widths.
template <class T, class Width>
void pack_rows(T* to, Width width, const T* from, int64_t count, const int64_t* along,
               int64_t depth) {
  // Rows are far apart, so the processor does not see them coming. Fetch about 4 KB ahead.
  int64_t lead = std::max<int64_t>(2, 1024 / count);
  for (int64_t k = 0; k < depth; ++k) {
    const T *row = from + along[k], *ahead = from + along[std::min(k + lead, depth - 1)];
    for (int64_t i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(ahead + i);
    T* panel = to + k * width;
    for (int64_t i = 0; i < count; i += width, panel += depth * width) {
      copy_short(panel, row + i, width);
    }
  }
}

template <int64_t kWidth>
constexpr std::integral_constant<int64_t, kWidth> fixed;

// Packs consecutive panels.
template <class T>
void pack(T* to, int64_t width, const T* from, const int64_t* across, int64_t count,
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
    } else if (width == 16) {
      rows(fixed<16>);
    } else if (width == 24) {
      rows(fixed<24>);
    } else {
      rows(width);
    }
  }
}

}  // namespace tapeflow
