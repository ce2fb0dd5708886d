// Copies that are contiguous along one axis where they read, and along another where they write.
// They go a square at a time through the first cache, so that both sides use whole lines.
#include <numeric>

#include "executor/pool.h"
#include "executor/program.h"
#include "kernels/gemm_plan.h"
#include "kernels/packing.h"

namespace tapeflow {
namespace {

constexpr int64_t kSide = 64;
constexpr int64_t kSquaresInTask = 8;

// ("transpose16" to "transpose64", places of the source and the result, axes, parallel). `axes` is
// flat, with the extent of each and its strides in those two. The first axis is contiguous in the
// source, and the second in the result.
template <class T>
class Transpose : public SelfContained {
 public:
  explicit Transpose(PyObject* args) {
    PyObject *places, *axes;
    check(PyArg_ParseTuple(args, "OOp", &places, &axes, &parallel_));
    places_ = to_places(places);
    std::vector<int64_t> numbers = to_ints(axes);
    for (size_t i = 0; i + 2 < numbers.size(); i += 3) {
      axes_.push_back({numbers[i], numbers[i + 1], numbers[i + 2], i < 6 ? kSide : 1});
      squares_ *= ceil_div(axes_.back().extent, axes_.back().unit);
    }
    if (axes_.size() < 2) raise(PyExc_ValueError, "a transposition needs two axes");
  }

  void run(Buffer* slots) const override {
    const T* from = reinterpret_cast<const T*>(places_[0].in(slots));
    T* to = reinterpret_cast<T*>(places_[1].in(slots));
    parallel_for(ceil_div(squares_, kSquaresInTask), parallel_, [&](int64_t task) {
      int64_t end = std::min((task + 1) * kSquaresInTask, squares_);
      for (int64_t square = task * kSquaresInTask; square < end; ++square) move(to, from, square);
    });
  }

 private:
  struct Step {
    int64_t extent, from, to;
    int64_t unit;  // How far apart squares are along it.
  };

  void move(T* to, const T* from, int64_t square) const {
    int64_t sides[2];
    for (size_t i = 0; i < axes_.size(); ++i) {
      const Step& axis = axes_[i];
      int64_t count = ceil_div(axis.extent, axis.unit), start = square % count * axis.unit;
      if (i < 2) sides[i] = std::min(kSide, axis.extent - start);
      from += start * axis.from, to += start * axis.to, square /= count;
    }
    auto [rows, width] = sides;
    int64_t along[kSide], across[kSide];
    std::iota(along, along + rows, 0);
    for (int64_t i = 0; i < width; ++i) across[i] = i * axes_[1].from;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < width; i += 64 / sizeof(T))
        __builtin_prefetch(to + row * axes_[0].to + i, 1, 2);
    }
    alignas(64) T turned[kSide * kSide];
    pack(turned, width, from, across, width, along, rows);
    for (int64_t row = 0; row < rows; ++row)
      copy_short(to + row * axes_[0].to, turned + row * width, width);
  }

  std::vector<Place> places_;
  std::vector<Step> axes_;
  int64_t squares_ = 1;
  int parallel_;
};

InstructionKind<Transpose<uint16_t>> transpose16("transpose16");
InstructionKind<Transpose<uint32_t>> transpose32("transpose32");
InstructionKind<Transpose<uint64_t>> transpose64("transpose64");

}  // namespace
}  // namespace tapeflow
