// The outer loops of a batch of matrix products, C = A B, around an emitted tile kernel. Each of
// the batch, the rows, the columns and the summed axis is a nest of strided axes.
// gemm_plan.cpp chooses the blocking.
#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>

#include "executor/pool.h"
#include "executor/program.h"
#include "kernels/gemm_plan.h"
#include "kernels/packing.h"

namespace tapeflow {
namespace {

class Axes {
 public:
  Axes() = default;
  explicit Axes(AxisList axes) : axes_(std::move(axes)) {
    for (const Axis& axis : axes_) size_ *= axis.extent;
  }

  int64_t size() const { return size_; }
  int64_t step(Operand operand) const { return axes_.back().strides[operand]; }

  int64_t offset(Operand operand, int64_t position) const {
    int64_t total = 0;
    for (size_t i = axes_.size() - 1; i > 0; position /= axes_[i--].extent) {
      total += position % axes_[i].extent * axes_[i].strides[operand];
    }
    return total + position * axes_[0].strides[operand];
  }

  // Calls visit(offset, length) for each run of the innermost axis within a range of positions.
  template <class Visit>
  void runs(Operand operand, int64_t begin, int64_t count, Visit visit) const {
    int64_t extent = axes_.back().extent, room = extent - (begin < extent ? begin : begin % extent);
    for (int64_t end = begin + count; begin < end; begin += room, room = extent) {
      visit(offset(operand, begin), std::min(room, end - begin));
    }
  }

  // The offset of each position in a range. The last is repeated up to a multiple of `unit`.
  void table(Operand operand, int64_t begin, int64_t count, int64_t* out, int64_t unit = 1) const {
    int64_t stride = step(operand);
    runs(operand, begin, count, [&](int64_t first, int64_t length) {
      for (int64_t i = 0; i < length; ++i, first += stride) *out++ = first;
    });
    std::fill_n(out, (unit - count % unit) % unit, out[-1]);
  }

 private:
  AxisList axes_;
  int64_t size_ = 1;
};

// What a tile kernel takes. Mirrored in backends/cpu/tile_kernel.py.
struct Tiles {
  const void *a, *b;
  void* c;
  const int64_t *a_rows, *c_rows;
  const int64_t* runs;  // Pairs of an offset in A and a length.
  int64_t rows, panels, run_count, a_step, b_step, b_panel, b_ahead, accumulate;
  int64_t lanes;  // How many of those in the last vector of a panel are in C.
};

// A kernel fetches B this far ahead, which covers the latency of the second cache.
constexpr int64_t kStepsAhead = 6;

using TileKernel = void (*)(const Tiles*);
using WideningKernel = void (*)(void* to, const uint16_t* from, int64_t count);

thread_local Workspace workspace, partial_sums;

// ("gemm32" or "gemm64", kernels, their owners, places, axes, machine). The tile kernels come by
// shape and then by vectors, and after them the one that widens B.
template <class T>
class Gemm : public SelfContained {
 public:
  explicit Gemm(PyObject* args) {
    PyObject *kernels, *owners, *places, *axes, *machine;
    check(PyArg_ParseTuple(args, "OOOOS", &kernels, &owners, &places, &axes, &machine));
    owners_ = Ref::borrow(owners);
    GemmPlan plan = plan_gemm(axes, machine);
    auto kernel = [&](int64_t position) {
      int64_t address = to_int(Ref::steal(PySequence_GetItem(kernels, position)).get());
      if (!address) raise(PyExc_ValueError, "a kernel of a product was not loaded");
      return address;
    };
    int64_t before = plan.shape * kMostVectors - 1;
    whole_ = reinterpret_cast<TileKernel>(kernel(before + plan.whole_vectors));
    edge_ = reinterpret_cast<TileKernel>(kernel(before + plan.edge_vectors));
    if (plan.narrow_b)
      widen_ = reinterpret_cast<WideningKernel>(kernel(kTileShapes * kMostVectors));
    places_ = to_places(places);
    if (plan.swapped) std::swap(places_.at(kA), places_.at(kB));
    batch_ = Axes(std::move(plan.batch)), m_ = Axes(std::move(plan.m));
    n_ = Axes(std::move(plan.n)), k_ = Axes(std::move(plan.k));
    block_ = plan.blocking, lanes_ = plan.lanes, lanewise_ = plan.lanewise, paired_ = plan.paired;
    down_ = ceil_div(m_.size(), block_.task_rows),
    across_ = ceil_div(n_.size(), block_.task_columns);
    parts_ = ceil_div(k_.size(), block_.task_depth);
  }

  void run(Buffer* slots) const override {
    T* data[3];
    for (Operand operand : {kA, kB, kC})
      data[operand] = reinterpret_cast<T*>(places_[operand].in(slots));
    if (parts_ > 1) return run_in_parts(data);
    parallel_for(batch_.size() * down_ * across_, block_.parallel,
                 [&](int64_t task) { Task(*this, data, task, 0).run(); });
  }

 private:
  // The first part of the sum goes to C. Each other goes to a copy of it, and is added afterwards.
  void run_in_parts(T* const* data) const {
    int64_t size = m_.size() * n_.size(), apart = ceil_div(size * sizeof(T), 64) * 64;
    char* copies = partial_sums.at_least((parts_ - 1) * apart);
    auto result = [&](int64_t part) {
      return part ? reinterpret_cast<T*>(copies + (part - 1) * apart) : data[kC];
    };
    int64_t rectangles = down_ * across_;
    parallel_for(parts_ * rectangles, block_.parallel, [&](int64_t task) {
      int64_t part = task / rectangles;
      T* places[] = {data[kA], data[kB], result(part)};
      Task(*this, places, task % rectangles, part * block_.task_depth).run();
    });
    for (int64_t part = 1; part < parts_; ++part)
      std::transform(data[kC], data[kC] + size, result(part), data[kC], std::plus<T>());
  }

  // One rectangle of one result, summed from `first_step` on.
  class Task {
   public:
    Task(const Gemm& gemm, T* const* data, int64_t task, int64_t first_step)
        : p_(gemm), block_(gemm.block_), first_step_(first_step) {
      int64_t example = task / (p_.down_ * p_.across_),
              part = task - example * p_.down_ * p_.across_;
      auto find = [&](Operand x, bool narrow, const T*& wide, const uint16_t*& halves) {
        if (int64_t start = p_.batch_.offset(x, example); narrow) {
          halves = reinterpret_cast<const uint16_t*>(data[x]) + start;
        } else {
          wide = data[x] + start;
        }
      };
      find(kA, p_.paired_, a_, narrow_a_);
      find(kB, p_.paired_ || p_.widen_, b_, narrow_b_);
      c_ = data[kC] + p_.batch_.offset(kC, example);
      first_row_ = part / p_.across_ * block_.task_rows;
      first_column_ = part % p_.across_ * block_.task_columns;
      carve();
    }

    void run() {
      int64_t last_row = std::min(first_row_ + block_.task_rows, p_.m_.size());
      int64_t last_column = std::min(first_column_ + block_.task_columns, p_.n_.size());
      if (block_.kept_rows) {
        for (int64_t row = first_row_; row < last_row; row += block_.kept_rows) {
          sum({row, std::min(row + block_.kept_rows, last_row)}, {first_column_, last_column});
        }
        return;
      }
      for (int64_t column = first_column_; column < last_column; column += block_.columns) {
        sum({first_row_, last_row}, {column, std::min(column + block_.columns, last_column)});
      }
    }

   private:
    struct Range {
      int64_t begin, end;
    };

    // Completes a rectangle of C. If it is several blocks wide, they share what is packed of A.
    void sum(Range rows, Range columns) {
      int64_t end = std::min(first_step_ + block_.task_depth, p_.k_.size());
      for (int64_t k = first_step_; k < end; k += block_.depth) {
        depth_ = std::min(block_.depth, end - k), steps_ = steps_in(depth_);
        for (column_ = columns.begin; column_ < columns.end; column_ += block_.columns) {
          columns_ = std::min(block_.columns, columns.end - column_);
          prepare_b(k);
          bool first = column_ == columns.begin;
          if (first) list_runs(k);
          for (int64_t row = rows.begin; row < rows.end; row += block_.rows) {
            tiles_.rows = std::min(block_.rows, rows.end - row);
            prepare_a(row, packed_a_ + (block_.kept_rows ? (row - rows.begin) * steps_ : 0), first);
            multiply(row, k > first_step_);
          }
        }
      }
    }

    // Of a tile kernel, for so many elements along the summed axis.
    int64_t steps_in(int64_t length) const { return p_.paired_ ? ceil_div(length, 2) : length; }

    void carve() {
      int64_t rows = block_.rows, columns = block_.columns, depth = block_.depth;
      int64_t steps = steps_in(depth), longer = std::max(rows, columns);
      int64_t halves = p_.paired_ ? (depth + 4) * (longer + 4) : p_.widen_ ? depth * columns : 0;
      auto room = [](int64_t count, size_t size) { return ceil_div(count * size, 64) * 64; };
      int64_t sizes[] = {
          room(steps * (block_.packs_b ? columns : block_.width), sizeof(T)),
          room(block_.packs_a ? std::max(rows, block_.kept_rows) * steps : 0, sizeof(T)),
          room(block_.direct_c ? 0 : rows * columns * (1 + block_.turns_c), sizeof(T)),
          room(2 * rows + columns + 3 * depth + 2, sizeof(int64_t)),
          room(halves, sizeof(uint16_t))};
      char* memory = workspace.at_least(sizes[0] + sizes[1] + sizes[2] + sizes[3] + sizes[4]);
      packed_b_ = reinterpret_cast<T*>(memory);
      packed_a_ = reinterpret_cast<T*>(memory += sizes[0]);
      staged_ = reinterpret_cast<T*>(memory += sizes[1]);
      a_rows_ = reinterpret_cast<int64_t*>(memory += sizes[2]);
      narrow_panels_ = reinterpret_cast<uint16_t*>(memory + sizes[3]);
      c_rows_ = a_rows_ + rows, offsets_ = c_rows_ + rows, along_ = offsets_ + columns;
      runs_ = along_ + depth;
      tiles_.a_rows = a_rows_, tiles_.c_rows = c_rows_, tiles_.runs = runs_;
    }

    // Packs B, or only its last panel if that ends inside a vector.
    void prepare_b(int64_t k) {
      int64_t whole = columns_ / block_.width * block_.width, rest = columns_ - whole;
      int64_t edge_width = ceil_div(rest, p_.lanes_) * p_.lanes_;
      if (!block_.packs_b) {
        whole_b_ = {b_ + p_.k_.offset(kB, k) + p_.n_.offset(kB, column_), p_.k_.step(kB),
                    p_.n_.offset(kB, block_.width)};
        edge_b_ = {whole_b_.data + whole, whole_b_.step, 0};
        if (rest == edge_width) return;
      }
      p_.n_.table(kB, column_, columns_, offsets_);
      p_.k_.table(kB, k, depth_, along_);
      int64_t packed = block_.packs_b ? whole : 0;  // Columns, in whole panels.
      auto pack_all = [&](auto* to, auto* from) {
        pack(to, block_.width, from, offsets_, packed, along_, depth_);
        pack(to + packed * depth_, edge_width, from, offsets_ + whole, rest, along_, depth_);
      };
      if (p_.paired_) {
        auto* to = reinterpret_cast<uint32_t*>(packed_b_);
        pack_pairs(to, block_.width, narrow_b_, offsets_, whole, along_, depth_, narrow_panels_);
        pack_pairs(to + whole * steps_, edge_width, narrow_b_, offsets_ + whole, rest, along_,
                   depth_, narrow_panels_);
      } else if (p_.widen_) {
        pack_all(narrow_panels_, narrow_b_);
        p_.widen_(packed_b_, narrow_panels_, (packed + edge_width) * depth_);
      } else {
        pack_all(packed_b_, b_);
      }
      if (block_.packs_b) whole_b_ = {packed_b_, block_.width, block_.width * steps_};
      edge_b_ = {packed_b_ + packed * steps_, edge_width, 0};
    }

    // Says where A is along this block of the summed axis.
    void list_runs(int64_t k) {
      int64_t* run = runs_;
      auto add_run = [&](int64_t offset, int64_t length) {
        *run++ = offset, *run++ = steps_in(length);
      };
      if (block_.packs_a) {
        p_.k_.table(kA, k, depth_, along_);
        add_run(0, depth_);
      } else {
        p_.k_.runs(kA, k, depth_, add_run);
      }
      tiles_.run_count = (run - runs_) / 2;
    }

    // If A is packed, then it goes to `packed`, where it already is unless this is its `first` use.
    void prepare_a(int64_t row, T* packed, bool first) {
      int64_t height = block_.tile_rows, rows = tiles_.rows;
      if (first || !block_.packs_a) p_.m_.table(kA, row, rows, a_rows_, height);
      if (p_.paired_) return prepare_pairs(reinterpret_cast<uint32_t*>(packed), first);
      tiles_.a = a_, tiles_.a_step = p_.k_.step(kA);
      if (!block_.packs_a) return;
      if (first) pack(packed, height, a_, a_rows_, rows, along_, depth_);
      for (int64_t tile = 0; tile < rows; tile += height) {
        for (int64_t i = 0; i < height; ++i)
          a_rows_[tile + i] = tile * depth_ + std::min(i, rows - 1 - tile);
      }
      tiles_.a = packed, tiles_.a_step = height;
    }

    // The rows make one panel, since joining pairs is quick only along long rows.
    void prepare_pairs(uint32_t* packed, bool first) {
      tiles_.a = narrow_a_, tiles_.a_step = 2;
      if (!block_.packs_a) return;
      int64_t rows = tiles_.rows, width = ceil_div(rows, block_.tile_rows) * block_.tile_rows;
      if (first)
        pack_pairs(packed, width, narrow_a_, a_rows_, rows, along_, depth_, narrow_panels_);
      for (int64_t i = 0; i < width; ++i) a_rows_[i] = 2 * std::min(i, rows - 1);
      tiles_.a = packed, tiles_.a_step = 2 * width;
    }

    struct Panels {
      const T* data;
      int64_t step, apart;
    };

    void multiply(int64_t row, bool accumulate) {
      int64_t panels = columns_ / block_.width, whole = panels * block_.width;
      if (panels) call(p_.whole_, whole_b_, panels, row, column_, whole, accumulate);
      if (int64_t rest = columns_ - whole) {
        call(p_.edge_, edge_b_, 1, row, column_ + whole, rest, accumulate);
      }
    }

    // Writes straight into C where its rows are contiguous, and otherwise by way of a copy.
    void call(TileKernel kernel, Panels b, int64_t panels, int64_t row, int64_t column,
              int64_t count, bool accumulate) {
      tiles_.b = b.data, tiles_.b_step = b.step, tiles_.b_panel = b.apart, tiles_.panels = panels;
      tiles_.b_ahead = block_.streams_b ? b.apart : kStepsAhead * b.step;
      int64_t rows = tiles_.rows, width = ceil_div(count, p_.lanes_) * p_.lanes_;
      tiles_.lanes = p_.lanes_ - (width - count);
      if (p_.lanewise_) tiles_.a = a_ + column;
      if (block_.direct_c) {
        p_.m_.table(kC, row, rows, c_rows_, block_.tile_rows);
        tiles_.c = c_ + column, tiles_.accumulate = accumulate;
        return kernel(&tiles_);
      }
      for (int64_t i = 0; i < ceil_div(rows, block_.tile_rows) * block_.tile_rows; ++i)
        c_rows_[i] = i * width;
      tiles_.c = staged_, tiles_.accumulate = false;
      kernel(&tiles_);
      Side down{p_.m_, row, rows}, across{p_.n_, column, count};
      if (!block_.turns_c) return write(staged_, width, down, across, c_rows_, accumulate);
      T* turned = staged_ + block_.rows * block_.columns;
      std::iota(offsets_, offsets_ + count, 0);
      pack(turned, rows, staged_, c_rows_, rows, offsets_, count);
      write(turned, rows, across, down, offsets_, accumulate);
    }

    struct Side {
      const Axes& axes;
      int64_t begin, count;
    };

    // Moves a scratch block to C. Its rows lie along `inner`. `table` has room for `outer`.
    void write(const T* from, int64_t width, Side outer, Side inner, int64_t* table,
               bool accumulate) {
      outer.axes.table(kC, outer.begin, outer.count, table);
      int64_t step = inner.axes.step(kC);
      inner.axes.runs(kC, inner.begin, inner.count, [&](int64_t offset, int64_t length) {
        for (int64_t i = 0; i < outer.count; ++i)
          unstage(c_ + table[i] + offset, step, from + i * width, length, accumulate);
        from += length;
      });
    }

    static void unstage(T* to, int64_t step, const T* from, int64_t count, bool accumulate) {
      if (step == 1 && !accumulate) return copy_short(to, from, count);
      if (step == 1) return void(std::transform(to, to + count, from, to, std::plus<T>()));
      for (int64_t i = 0; i < count; ++i)
        to[i * step] = accumulate ? to[i * step] + from[i] : from[i];
    }

    const Gemm& p_;
    const Blocking& block_;
    int64_t first_step_;
    const T *a_ = nullptr, *b_ = nullptr;
    const uint16_t *narrow_a_ = nullptr, *narrow_b_ = nullptr;
    uint16_t* narrow_panels_;
    T *c_, *packed_a_, *packed_b_, *staged_;
    int64_t *a_rows_, *c_rows_, *offsets_, *along_, *runs_;
    int64_t first_row_, first_column_, column_ = 0, columns_ = 0, depth_ = 0, steps_ = 0;
    Panels whole_b_{}, edge_b_{};
    Tiles tiles_{};
  };

  TileKernel whole_, edge_;
  WideningKernel widen_ = nullptr;
  Ref owners_;
  int64_t lanes_;
  bool lanewise_, paired_;
  std::vector<Place> places_;
  Axes batch_, m_, n_, k_;
  Blocking block_;
  int64_t down_, across_, parts_;
};

InstructionKind<Gemm<float>> gemm32("gemm32");
InstructionKind<Gemm<double>> gemm64("gemm64");
// Integers are unsigned here, so that they wrap.
InstructionKind<Gemm<uint32_t>> integer_gemm32("integer gemm32");
InstructionKind<Gemm<uint64_t>> integer_gemm64("integer gemm64");

}  // namespace
}  // namespace tapeflow
