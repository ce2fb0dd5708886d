// Greedy colourings of the columns of a sparse pattern.
//
// Each row keeps the colours of its columns as the bits of one word, so a column finds a free
// colour without visiting the columns that it meets. Those that find none among 64 wait for the
// next 64.
#include <array>

#include "sparsity/groups.h"

namespace tapeflow {
namespace {

using Colors = std::vector<int32_t>;
using Mask = uint64_t;
constexpr int kWindow = 64;
constexpr int32_t kNone = -1;

// Gives each column in turn the lowest colour that none of its rows rules out. Those of one row are
// forbidden(row, colours in it, first colour of the window, colours so far).
template <class Forbidden>
Colors first_fit(const Groups& rows_of, size_t rows, bool largest_first, Forbidden forbidden) {
  Colors colors(rows_of.size(), kNone), waiting(rows_of.size());
  std::iota(waiting.begin(), waiting.end(), 0);
  if (largest_first) {
    auto is_larger = [&](int32_t a, int32_t b) { return rows_of[a].size() > rows_of[b].size(); };
    std::stable_sort(waiting.begin(), waiting.end(), is_larger);
  }
  std::vector<Mask> seen(rows);
  for (int32_t base = 0; !waiting.empty(); base += kWindow) {
    Colors later;
    for (int32_t column : waiting) {
      Mask taken = 0;
      for (int32_t row : rows_of[column]) taken |= forbidden(row, seen[row], base, colors);
      if (taken == ~Mask{0}) {
        later.push_back(column);
        continue;
      }
      int bit = __builtin_ctzll(~taken);
      colors[column] = base + bit;
      for (int32_t row : rows_of[column]) seen[row] |= Mask{1} << bit;
    }
    waiting = std::move(later);
    for (int32_t column : waiting) {
      for (int32_t row : rows_of[column]) seen[row] = 0;
    }
  }
  return colors;
}

int32_t count_of(const Colors& colors) {
  return colors.empty() ? 0 : *std::max_element(colors.begin(), colors.end()) + 1;
}

// Always colours a column that has the fewest colours left (DSATUR), which finds the best tiling of
// most stencils. Gives nothing once it needs more than `most` colours, which are below 64.
Colors by_saturation(const Groups& rows_of, const Groups& columns_of, int most) {
  Colors colors(rows_of.size(), kNone);
  std::vector<Mask> taken(rows_of.size());
  // A column joins a queue whenever its saturation grows. Its older places are skipped.
  std::array<Colors, kWindow + 1> queues;
  std::array<size_t, kWindow + 1> heads{};
  queues[0].resize(rows_of.size());
  std::iota(queues[0].begin(), queues[0].end(), 0);
  auto is_smaller = [&](int32_t a, int32_t b) { return rows_of[a].size() < rows_of[b].size(); };
  // A start at the edge of a grid would leave choices open that clash further in.
  auto middle = queues[0].begin() + queues[0].size() / 2;
  std::rotate(queues[0].begin(), middle, queues[0].end());
  std::iter_swap(queues[0].begin(),
                 std::max_element(queues[0].begin(), queues[0].end(), is_smaller));
  for (int level = 0; level >= 0;) {
    if (heads[level] == queues[level].size()) {
      --level;
      continue;
    }
    int32_t column = queues[level][heads[level]++];
    if (colors[column] != kNone) continue;
    int color = colors[column] = __builtin_ctzll(~taken[column]);
    if (color >= most) return {};
    for (int32_t row : rows_of[column]) {
      for (int32_t other : columns_of[row]) {
        if (colors[other] != kNone || taken[other] >> color & 1) continue;
        int saturation = __builtin_popcountll(taken[other] |= Mask{1} << color);
        queues[saturation].push_back(other);
        level = std::max(level, saturation);
      }
    }
  }
  return colors;
}

// (rows, columns, height, width), to colours that differ for any two columns that share a row.
PyObject* color_columns(PyObject*, PyObject* args) {
  return guarded([&] {
    PyObject *row_array, *column_array;
    Py_ssize_t height, width;
    check(PyArg_ParseTuple(args, "OOnn", &row_array, &column_array, &height, &width));
    Indices rows(row_array), columns(column_array);
    Groups rows_of(columns, rows, width), columns_of(rows, columns, height);
    size_t least = 1;
    for (Py_ssize_t row = 0; row < height; ++row) least = std::max(least, columns_of[row].size());
    auto all_seen = [](int32_t, Mask seen, int32_t, const Colors&) { return seen; };
    Colors best = first_fit(rows_of, height, false, all_seen);
    if (size_t count = count_of(best); count > least) {
      Colors other = count <= kWindow ? by_saturation(rows_of, columns_of, count - 1)
                                      : first_fit(rows_of, height, true, all_seen);
      if (!other.empty() && size_t(count_of(other)) < count) best = std::move(other);
    }
    return to_bytes(best);
  });
}

// (rows, columns, size) of a symmetric pattern without its diagonal, to a restricted star
// colouring: neighbours differ, and two neighbours of a vertex share a colour only if it is above
// the vertex's.
PyObject* color_stars(PyObject*, PyObject* args) {
  return guarded([&] {
    PyObject *row_array, *column_array;
    Py_ssize_t size;
    check(PyArg_ParseTuple(args, "OOn", &row_array, &column_array, &size));
    Indices rows(row_array), columns(column_array);
    rows.check_below(size);
    auto forbidden = [](int32_t neighbor, Mask seen, int32_t base, const Colors& colors) -> Mask {
      if (colors[neighbor] == kNone) return seen;
      if (colors[neighbor] < base) return 0;
      Mask own = Mask{1} << (colors[neighbor] - base);
      return own | (seen & (own - 1));
    };
    return to_bytes(first_fit(Groups(columns, rows, size), size, true, forbidden));
  });
}

PyMethodDef functions[] = {{"color_columns", color_columns, METH_VARARGS, nullptr},
                           {"color_stars", color_stars, METH_VARARGS, nullptr},
                           {}};

Extension extension([](PyObject* module) { check(PyModule_AddFunctions(module, functions) == 0); });

}  // namespace
}  // namespace tapeflow
