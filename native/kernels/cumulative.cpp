// Running totals along an axis. Each step needs the last, so no loop kernel fits.
#include <algorithm>
#include <cmath>
#include <functional>

#include "executor/pool.h"
#include "executor/program.h"

namespace tapeflow {
namespace {

constexpr int64_t kColumns = 256;  // Totals that a task keeps at once.
constexpr int64_t kTaskElements = 1 << 14;

// (name, place, result slot, outer, length, inner), for a tensor of [outer, length, inner].
template <class T, class Total, template <class> class Combine>
class Cumulative : public Instruction {
 public:
  explicit Cumulative(PyObject* args) {
    long long slot, offset;
    check(PyArg_ParseTuple(args, "(LL)LLLL", &slot, &offset, &result_, &outer_, &length_, &inner_));
    source_ = {slot, offset};
  }

  void run(Buffer* slots) const override {
    int64_t size = outer_ * length_ * inner_;
    slots[result_] = allocate(size * sizeof(T));
    if (size == 0) return;
    auto* from = reinterpret_cast<const T*>(source_.in(slots));
    auto* to = reinterpret_cast<T*>(slots[result_].data());
    int64_t across = (inner_ + kColumns - 1) / kColumns, strips = outer_ * across;
    int64_t tasks = std::clamp<int64_t>(size / kTaskElements, 1, strips);
    parallel_for(tasks, true, [&](int64_t task) {
      for (int64_t strip = strips * task / tasks; strip < strips * (task + 1) / tasks; ++strip) {
        int64_t column = strip % across * kColumns,
                start = strip / across * length_ * inner_ + column;
        scan(from + start, to + start, std::min<int64_t>(kColumns, inner_ - column));
      }
    });
  }

 private:
  void scan(const T* from, T* to, int64_t columns) const {
    if (columns == 1) {  // One total stays in a register.
      Total total = *to = *from;
      for (int64_t i = 1; i < length_; ++i) {
        to[i * inner_] = total = Combine<Total>()(total, from[i * inner_]);
      }
      return;
    }
    Total totals[kColumns];
    for (int64_t j = 0; j < columns; ++j) totals[j] = to[j] = from[j];
    for (int64_t i = 1; i < length_; ++i) {
      from += inner_, to += inner_;
      for (int64_t j = 0; j < columns; ++j)
        to[j] = totals[j] = Combine<Total>()(totals[j], from[j]);
    }
  }

  Place source_;
  long long result_, outer_, length_, inner_;
};

// log(exp(x) + exp(y)). Equal operands may be infinite, and then have no difference.
template <class T>
struct LogAddExp {
  T operator()(T x, T y) const {
    return std::max(x, y) + std::log1p(x == y ? 1 : std::exp(-std::abs(x - y)));
  }
};

InstructionKind<Cumulative<float, double, LogAddExp>> log_f32("cumulative_logsumexp float32");
InstructionKind<Cumulative<double, double, LogAddExp>> log_f64("cumulative_logsumexp float64");
// Integers are unsigned here, so that they wrap.
InstructionKind<Cumulative<float, double, std::plus>> sum_f32("cumsum float32");
InstructionKind<Cumulative<double, double, std::plus>> sum_f64("cumsum float64");
InstructionKind<Cumulative<uint32_t, uint32_t, std::plus>> sum_i32("cumsum int32");
InstructionKind<Cumulative<uint64_t, uint64_t, std::plus>> sum_i64("cumsum int64");
InstructionKind<Cumulative<float, double, std::multiplies>> product_f32("cumprod float32");
InstructionKind<Cumulative<double, double, std::multiplies>> product_f64("cumprod float64");
InstructionKind<Cumulative<uint32_t, uint32_t, std::multiplies>> product_i32("cumprod int32");
InstructionKind<Cumulative<uint64_t, uint64_t, std::multiplies>> product_i64("cumprod int64");

}  // namespace
}  // namespace tapeflow
