#include "kernels/gemm_plan.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <tuple>

#include "executor/pool.h"

namespace tapeflow {
namespace {

// The axes that `belongs` picks, with those joined that follow each other in all three matrices.
template <class Predicate>
AxisList merged(const AxisList& axes, Predicate belongs) {
  AxisList result;
  for (Axis axis : axes) {
    if (!belongs(axis.strides)) continue;
    auto follows = [&](Operand x) {
      return result.back().strides[x] == axis.extent * axis.strides[x];
    };
    if (!result.empty() && follows(kA) && follows(kB) && follows(kC)) {
      axis.extent *= result.back().extent;
      result.pop_back();
    }
    result.push_back(axis);
  }
  if (result.empty()) result.push_back({1, {0, 0, 0}});
  return result;
}

int64_t size_of(const AxisList& axes) {
  int64_t size = 1;
  for (const Axis& axis : axes) size *= axis.extent;
  return size;
}

int64_t round_up(int64_t n, int64_t unit) { return ceil_div(n, unit) * unit; }

// A multiple of `unit`, at most about `limit`, that cuts `size` into nearly equal blocks.
int64_t even_block(int64_t size, int64_t limit, int64_t unit) {
  return round_up(ceil_div(size, ceil_div(size, std::max(limit, unit))), unit);
}

// A B that streams is read this many rows at a time: prefetchers follow no more than about 32.
constexpr int64_t kStreams = 24;
constexpr int64_t kFewRows = 32;      // Up to here, reading a large B takes longer than using it.
constexpr int64_t kLoopOverhead = 4;  // Instructions in a step of a tile, beside its work.

// Lanewise tiles read whole vectors of A at every step, so that few steps fill the first cache.
constexpr int64_t kLanewiseDepth = 48;

constexpr int64_t kShortestTurned = 8;  // A narrower block is transposed no faster than scattered.
constexpr int64_t kLongestChain = 512;
constexpr int64_t kMostParts = 16;  // Of a long sum.
constexpr int64_t kSlabRows = 128;
constexpr int64_t kShallowestSlab = 96;  // Below this, adding each block to C costs too much.

// Whether an operand moves by the same stride at every step through nested axes.
bool evenly_spaced(const AxisList& axes, Operand x) {
  auto breaks = [&](const Axis& outer, const Axis& inner) {
    return outer.strides[x] != inner.extent * inner.strides[x];
  };
  return std::adjacent_find(axes.begin(), axes.end(), breaks) == axes.end();
}

// A product with one of its operands as A.
class Layout {
 public:
  Layout(AxisList axes, bool swapped, const GemmMachine& machine) : machine_(machine) {
    plan_.swapped = swapped, plan_.lanes = machine.lanes;
    plan_.lanewise = machine.lanewise, plan_.narrow_b = machine.narrow_b;
    plan_.paired = machine.paired;
    for (Axis& axis : axes) {
      if (swapped) std::swap(axis.strides[kA], axis.strides[kB]);
    }
    auto outer = [](const Axis& x, const Axis& y) {
      return std::pair(std::abs(x.strides[kC]), std::abs(x.strides[kA])) >
             std::pair(std::abs(y.strides[kC]), std::abs(y.strides[kA]));
    };
    for (auto next = axes.begin(); next != axes.end(); ++next) {  // Stable, and with no buffer.
      std::rotate(std::upper_bound(axes.begin(), next, *next, outer), next, next + 1);
    }
    plan_.k = merged(axes, [](const int64_t* s) { return !s[kC]; });
    auto is_column = [&](const int64_t* s) {
      return machine.lanewise ? s[kA] == 1 && s[kB] == 1 && s[kC] == 1 : s[kC] && s[kB] && !s[kA];
    };
    plan_.m = merged(axes, [](const int64_t* s) { return s[kC] && !s[kB]; });
    plan_.n = merged(axes, is_column);
    plan_.batch = merged(axes, [&](const int64_t* s) { return s[kC] && s[kB] && !is_column(s); });
    rows_ = size_of(plan_.m), columns_ = size_of(plan_.n), depth_ = size_of(plan_.k);
    batch_ = size_of(plan_.batch);
    double steps[kTileShapes];
    for (int i = 0; i < kTileShapes; ++i) {
      bool in_place = b_has_panels(machine.shapes[i].vectors * machine.lanes);
      steps[i] = step_cost(machine.shapes[i]) - (in_place ? columns_ * machine.b_packed : 0);
    }
    plan_.shape = std::min_element(std::begin(steps), std::end(steps)) - steps;
    tile_ = machine.shapes[plan_.shape], width_ = tile_.vectors * machine.lanes;
    cost_ = total_cost(step_cost(tile_));
  }

  double cost() const { return cost_; }

  double total_cost(double step) const {
    double passes = direct_c() ? 0 : ceil_div(depth_, block_depth());
    double each = plan_.n.back().strides[kC] == 1 ? machine_.c_copied : machine_.c_scattered;
    if (turns_c()) each = machine_.c_copied + machine_.b_transposed;
    double writing = passes * rows_ * columns_ * each;
    return batch_ * (step * steps() + moving_a() + moving_b() + writing);
  }

  bool transposes_small_b() const {
    bool small = double(columns_) * depth_ * machine_.item <= machine_.core_cache / 2;
    return small && !machine_.lanewise && !machine_.paired && batch_ == 1 &&
           plan_.n.back().strides[kB] != 1 && direct_c();
  }

  GemmPlan finish() && {
    Blocking& block = plan_.blocking;
    block.tile_rows = tile_.rows, block.width = width_, block.task_depth = task_depth();
    block.depth = even_block(block.task_depth, block_depth(), per_step());
    block.packs_a = packs_a(), block.packs_b = packs_b(), block.direct_c = direct_c();
    block.streams_b = streams_b(), block.turns_c = turns_c();
    block.parallel = machine_.threaded && cost() >= machine_.parallel_work;
    int64_t parts = ceil_div(depth_, block.task_depth);
    std::tie(block.task_rows, block.task_columns) = task_shape(block.parallel, parts);
    int64_t fitting = machine_.core_cache * 3 / 8 / (block.depth * operand_bytes());
    block.columns = even_block(block.task_columns, std::min<int64_t>(fitting, 2048), width_);
    block.rows = tile_.rows * (block.packs_a || !block.direct_c ? 16 : 40);
    if (block.packs_a && block.task_columns > block.columns) {
      int64_t kept = 2 * machine_.core_cache / (block.depth * operand_bytes());
      block.kept_rows = even_block(block.task_rows, kept, tile_.rows);
    }
    int64_t edge = ceil_div(columns_ % width_, machine_.lanes);
    plan_.edge_vectors = edge ? edge : tile_.vectors;
    plan_.whole_vectors = columns_ >= width_ ? tile_.vectors : plan_.edge_vectors;
    return std::move(plan_);
  }

 private:
  // The cost of one step along the summed axis, for the whole result.
  double step_cost(TileShape tile) const {
    auto panel = [&](int64_t count) {  // Bound by arithmetic, by loads, or by latency.
      int64_t loads = tile.rows * (machine_.lanewise ? count : 1) + count;
      double bound =
          std::max({double(tile.rows * count), machine_.gemm_load * loads, machine_.gemm_latency});
      return count ? bound + machine_.gemm_fetch * count +
                         machine_.gemm_row * (tile.rows + kLoopOverhead)
                   : 0;
    };
    int64_t width = tile.vectors * machine_.lanes,
            rest = ceil_div(columns_ % width, machine_.lanes);
    return ceil_div(rows_, tile.rows) * (columns_ / width * panel(tile.vectors) + panel(rest));
  }

  int64_t per_step() const { return machine_.paired ? 2 : 1; }
  int64_t steps() const { return ceil_div(depth_, per_step()); }
  int64_t operand_bytes() const { return machine_.item / per_step(); }

  // Whether the two elements of each pair lie side by side.
  bool has_pairs(Operand x) const {
    return plan_.k.back().strides[x] == 1 && plan_.k.back().extent % 2 == 0;
  }

  int64_t a_step_bytes() const { return std::abs(plan_.k.back().strides[kA]) * machine_.item; }

  bool direct_c() const { return evenly_spaced(plan_.n, kC) && plan_.n.back().strides[kC] == 1; }

  bool turns_c() const {
    const Axis& down = plan_.m.back();
    return down.strides[kC] == 1 && down.extent >= kShortestTurned && columns_ >= kShortestTurned;
  }

  // Long strides would map a tile of A to a few sets of the cache, and defeat prefetching.
  bool packs_a() const {
    if (machine_.lanewise) return false;
    if (machine_.paired) return !has_pairs(kA);
    return a_step_bytes() >= machine_.long_stride && columns_ > width_ && depth_ > 16;
  }

  int64_t b_step_bytes() const { return std::abs(plan_.k.back().strides[kB]) * machine_.item; }

  bool b_has_rows() const {
    return plan_.n.size() == 1 && plan_.n[0].strides[kB] == 1 && evenly_spaced(plan_.k, kB);
  }

  bool converts_b() const { return machine_.narrow_b || machine_.paired; }

  bool b_fits() const { return depth_ * b_step_bytes() <= machine_.core_cache / 2; }

  // With few rows in A, the time goes into reading a large B. That is quickest along its rows.
  bool streams_b() const {
    if (machine_.lanewise || machine_.paired) return false;
    return rows_ <= kFewRows && b_has_rows() && direct_c() && !b_fits() && columns_ >= 4 * width_;
  }

  // Where A has too few rows to repay packing B, a slab of whole rows of B may do as a block. This
  // gives its depth, or 0.
  int64_t slab_depth() const {
    if (rows_ > kSlabRows || !b_has_rows() || b_fits() || converts_b()) return 0;
    int64_t depth = machine_.core_cache / 4 / b_step_bytes();
    return depth >= kShallowestSlab ? depth : 0;
  }

  // Whether the rows of B come in pieces as wide as a tile, as in a copy that was packed before.
  bool b_has_panels(int64_t width) const {
    const Axis& inner = plan_.n.back();
    bool pieces = plan_.n.size() == 2 && inner.extent == width && inner.strides[kB] == 1;
    return pieces && evenly_spaced(plan_.k, kB) && b_step_bytes() <= machine_.long_stride;
  }

  bool packs_b() const {
    if (b_has_panels(width_) && !converts_b()) return false;
    if (!b_has_rows() || converts_b()) return true;
    if (machine_.lanewise) return false;
    int64_t step = b_step_bytes();
    if (rows_ <= tile_.rows || step <= machine_.long_stride || streams_b() || slab_depth())
      return false;
    // Where it lies, a vector may straddle two lines, which costs each tile a little.
    bool aligned = step % (machine_.lanes * machine_.item) == 0;
    return !b_fits() || (!aligned && rows_ > 16 * tile_.rows);
  }

  // Each block is added to C in turn, and too long a chain of such additions would lose digits.
  int64_t shallow_depth(int64_t wanted) const {
    return even_block(depth_, std::clamp(depth_ / kLongestChain, wanted, kLongestChain), 1);
  }

  // A tile of A stays in the first cache while a block of B streams by from the second.
  int64_t block_depth() const {
    if (streams_b()) return shallow_depth(kStreams);
    if (machine_.lanewise) return shallow_depth(kLanewiseDepth);
    int64_t column = tile_.rows * machine_.item;
    int64_t footprint = column * (a_step_bytes() <= column ? 1 : packs_a() ? 2 : 5);
    int64_t fitting = machine_.first_cache / 2 / footprint, slab = slab_depth();
    return even_block(depth_, slab ? std::min(slab, fitting) : fitting * per_step(), per_step());
  }

  double moving_a() const {
    bool strided = machine_.paired ? packs_a() : a_step_bytes() >= machine_.long_stride;
    return double(rows_) * steps() * (strided ? machine_.a_strided : machine_.a_in_place);
  }

  double moving_b() const {
    double each = packs_b() ? machine_.b_packed : machine_.b_in_place;
    if (plan_.n.back().strides[kB] != 1) each = machine_.b_transposed;
    int64_t moves = machine_.paired && (has_pairs(kB) || b_has_rows()) ? steps() : depth_;
    return double(columns_) * moves * (each + (machine_.narrow_b ? machine_.b_widened : 0));
  }

  bool dense_c() const {
    int64_t span = 1;
    for (const AxisList* axes : {&plan_.m, &plan_.n}) {
      for (const Axis& axis : *axes) {
        if (axis.strides[kC] < 0) return false;
        span += (axis.extent - 1) * axis.strides[kC];
      }
    }
    return span == rows_ * columns_;
  }

  // A long sum into a small result, such as a weight's gradient, is cut into parts. Each thread
  // then reads only the examples that it made, which matters most where cores share no cache.
  // The cut changes the rounding, so it must not follow the number of threads.
  int64_t task_depth() const {
    double result = double(rows_) * columns_;
    bool small = result * machine_.item <= machine_.core_cache / 4;
    if (!machine_.threaded || batch_ > 1 || !small || !dense_c()) return depth_;
    double most = std::min({double(rows_ + columns_) * depth_ / (result * machine_.gemm_part),
                            2 * cost() / machine_.parallel_work, double(kMostParts)});
    int64_t parts = 1;
    while (2 * parts <= most) parts *= 2;
    return round_up(ceil_div(depth_, parts), per_step());
  }

  // Rows and columns for a task. Each moves its own operands, so more tasks cost more.
  std::pair<int64_t, int64_t> task_shape(bool parallel, int64_t parts) const {
    int64_t threads = thread_count(), products = batch_ * parts;
    std::pair best(rows_, columns_);
    if (!parallel || threads == 1 || products >= 4 * threads) return best;
    int64_t counts[] = {1, 2, 4, threads, 2 * threads, 4 * threads, 8 * threads};
    std::sort(std::begin(counts), std::end(counts));
    std::fill(std::unique(std::begin(counts), std::end(counts)), std::end(counts), 0);
    double one = cost() / products, a = moving_a() / parts, b = moving_b() / parts;
    double least = INFINITY;
    for (int64_t across : counts) {
      for (int64_t down : counts) {
        if (!across || !down) break;
        int64_t rows = round_up(ceil_div(rows_, down), tile_.rows);
        int64_t columns = round_up(ceil_div(columns_, across), width_);
        double height = std::min(1.0, double(rows) / rows_);
        double breadth = std::min(1.0, double(columns) / columns_);
        int64_t tasks = products * ceil_div(rows_, rows) * ceil_div(columns_, columns);
        double each = one * height * breadth + machine_.gemm_task;
        each += a * height * (1 - breadth) + b * breadth * (1 - height);
        // A late thread leaves the others waiting for part of a task.
        double time = each * (ceil_div(tasks, threads) + 0.1);
        if (time < least) least = time, best = {rows, columns};
      }
    }
    return best;
  }

  const GemmMachine& machine_;
  GemmPlan plan_{};
  int64_t batch_, rows_, columns_, depth_, width_;
  TileShape tile_;
  double cost_;
};

GemmMachine read_machine(PyObject* bytes) {
  GemmMachine machine;
  if (PyBytes_Size(bytes) != sizeof machine) raise(PyExc_ValueError, "bad machine");
  std::memcpy(&machine, PyBytes_AS_STRING(bytes), sizeof machine);
  return machine;
}

Layout best_layout(PyObject* description, const GemmMachine& machine) {
  std::vector<int64_t> numbers = to_ints(description);
  AxisList axes;
  axes.reserve(numbers.size() / 4);
  for (size_t i = 0; i + 3 < numbers.size(); i += 4) {
    if (numbers[i] > 1)
      axes.push_back({numbers[i], {numbers[i + 1], numbers[i + 2], numbers[i + 3]}});
  }
  Layout straight(axes, false, machine);
  if (machine.narrow_b) return straight;
  Layout swapped(std::move(axes), true, machine);
  return std::move(swapped.cost() < straight.cost() ? swapped : straight);
}

// describe_gemm(axes, machine): (swapped, cost, transposes a small B, tile shape, vectors of whole
// panels, vectors of the last panel)
PyObject* describe_gemm(PyObject*, PyObject* args) {
  return guarded([&] {
    PyObject *axes, *bytes;
    check(PyArg_ParseTuple(args, "OS", &axes, &bytes));
    GemmMachine machine = read_machine(bytes);
    Layout layout = best_layout(axes, machine);
    double cost = layout.cost();
    bool transposes = layout.transposes_small_b();
    GemmPlan plan = std::move(layout).finish();
    return Ref::steal(Py_BuildValue("idiiii", plan.swapped, cost, transposes, plan.shape,
                                    int(plan.whole_vectors), int(plan.edge_vectors)));
  });
}

Extension extension([](PyObject* module) {
  static PyMethodDef functions[] = {{"describe_gemm", describe_gemm, METH_VARARGS, nullptr}, {}};
  check(PyModule_AddFunctions(module, functions) == 0);
});

}  // namespace

GemmPlan plan_gemm(PyObject* axes, PyObject* bytes) {
  GemmMachine machine = read_machine(bytes);
  return best_layout(axes, machine).finish();
}

}  // namespace tapeflow
