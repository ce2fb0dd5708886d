// Loops and branches, which run other programs.
#include "executor/control.h"

#include <algorithm>
#include <atomic>
#include <chrono>

#include "dispatch/templates.h"
#include "executor/pool.h"
#include "tensor/lists.h"

namespace tapeflow {
namespace {

// A stack that a loop reads or fills: a list, or a table with the items along its first axis.
struct StackLayout {
  bool is_list;
  ItemType item;

  Buffer make(int64_t length) const {
    return is_list ? new_list() : allocate(length * item.bytes());
  }

  Buffer read(const Buffer& stack, int64_t position) const {
    if (is_list) return item.read(stack, position);
    Buffer row = stack;
    row.advance(position * item.bytes());
    return row;
  }

  void write(const Buffer& stack, int64_t position, Buffer value) const {
    if (is_list) {
      item.write(stack, position, std::move(value));
    } else if (item.bytes()) {
      std::memcpy(stack.data() + position * item.bytes(), value.data(), item.bytes());
    }
  }
};

// Reads a sequence of (is a list, type of an item) pairs.
std::vector<StackLayout> to_layouts(PyObject* sequence) {
  std::vector<StackLayout> layouts;
  for (const Ref& pair : to_refs(sequence)) {
    Refs fields = to_refs(pair.get());
    layouts.push_back({to_int(fields.at(0).get()) != 0, ItemType(fields.at(1).get())});
  }
  return layouts;
}

// Lets Ctrl-C end a long loop. A thread's loops share one, since short loops may nest into a long
// one.
class SignalCheck {
 public:
  void after_step() {
    if (--countdown_ > 0) return;
    Clock::time_point now = Clock::now();
    // Reading the clock costs as much as a quick step, so those go by several at a time.
    countdown_ = now - std::exchange(looked_, now) < std::chrono::milliseconds(1) ? 8 : 1;
    if (now < due_ || is_worker()) return;
    due_ = now + std::chrono::milliseconds(50);
    HoldGil gil;
    check(PyErr_CheckSignals() == 0);
  }

 private:
  using Clock = std::chrono::steady_clock;
  int countdown_ = 0;
  Clock::time_point looked_, due_;
};

// ("loop", body, places, last uses, result slots, carries, conditional, reverse, layouts of the
// sliced stacks, layouts of the new stacks). See LoopSignature in control_flow/signature.py.
struct Loop : Control {
  const Program* body;
  Py_ssize_t carries;
  int conditional, reverse;
  std::vector<StackLayout> sliced, stacked;

  explicit Loop(PyObject* args) {
    PyObject *program, *place_list, *flags, *target_list, *read, *written;
    check(PyArg_ParseTuple(args, "OOOOnppOO", &program, &place_list, &flags, &target_list, &carries,
                           &conditional, &reverse, &read, &written));
    body = &as_program(program);
    read_site(place_list, flags, target_list);
    sliced = to_layouts(read);
    stacked = to_layouts(written);
  }

  void run(Buffer* slots) const override {
    Scratch<Buffer, 16> operands(places.size()), inputs(places.size());
    Scratch<Buffer, 16> outputs(targets.size()), stacks(stacked.size());
    take_operands(slots, operands.data());
    int64_t count = conditional ? 0 : std::max<int64_t>(load<int64_t>(operands[0]), 0), steps = 0;
    for (size_t i = 0; i < stacked.size(); ++i) stacks[i] = stacked[i].make(count);

    static thread_local SignalCheck signals;
    while (conditional ? load<uint8_t>(operands[0]) != 0 : steps < count) {
      int64_t position = reverse ? count - 1 - steps : steps;
      pass_operands(operands.data(), position, inputs.data());
      body->run(inputs.data(), outputs.data());
      std::move(outputs.data(), outputs.data() + carries, operands.data());
      for (size_t i = 0; i < stacked.size(); ++i) {
        stacked[i].write(stacks[i], position, std::move(outputs[carries + i]));
      }
      ++steps;
      signals.after_step();
    }

    operands[0] = count_buffer(steps);
    for (Py_ssize_t i = 0; i < carries; ++i) slots[targets[i]] = std::move(operands[i]);
    for (size_t i = 0; i < stacked.size(); ++i) slots[targets[carries + i]] = std::move(stacks[i]);
  }

  // The carries are moved, so that the body owns them.
  void pass_operands(Buffer* operands, int64_t position, Buffer* inputs) const {
    std::move(operands, operands + carries, inputs);
    size_t next = carries;
    for (const StackLayout& layout : sliced) {
      inputs[next] = layout.read(operands[next], position);
      ++next;
    }
    std::copy(operands + next, operands + places.size(), inputs + next);
  }
};

// The program of an arm. In an instance of a template, it is only made once the arm is taken: see
// OnDemand in templates/patterns.py.
class Arm {
 public:
  explicit Arm(PyObject* source)
      : source_(source), program_(PyList_Check(source) ? nullptr : &as_program(source)) {}

  const Program& program() const {
    if (const Program* made = program_.load(std::memory_order_acquire)) return *made;
    HoldGil gil;
    Ref made = first_fit(PyList_GET_ITEM(source_, 0), PyList_GET_ITEM(source_, 1));
    if (!made) raise(PyExc_OverflowError, "a value in an arm of a branch is too large");
    // The list keeps it alive, beside any that another thread made meanwhile.
    check(PyList_Append(source_, made.get()) == 0);
    program_.store(&as_program(made.get()), std::memory_order_release);
    return as_program(made.get());
  }

 private:
  PyObject* source_;
  mutable std::atomic<const Program*> program_;
};

// ("branch", arms, places, last uses, result slots): the first operand picks the arm.
struct Branch : Control {
  std::vector<std::unique_ptr<Arm>> arms;

  explicit Branch(PyObject* args) {
    PyObject *programs, *place_list, *flags, *target_list;
    check(PyArg_ParseTuple(args, "OOOO", &programs, &place_list, &flags, &target_list));
    for (const Ref& arm : to_refs(programs)) arms.push_back(std::make_unique<Arm>(arm.get()));
    read_site(place_list, flags, target_list);
  }

  void run(Buffer* slots) const override {
    Scratch<Buffer, 16> operands(places.size()), outputs(targets.size());
    take_operands(slots, operands.data());
    arms.at(load<int32_t>(operands[0]))->program().run(operands.data() + 1, outputs.data());
    for (size_t i = 0; i < targets.size(); ++i) slots[targets[i]] = std::move(outputs[i]);
  }
};

InstructionKind<Loop> loop_kind("loop");
InstructionKind<Branch> branch_kind("branch");

}  // namespace
}  // namespace tapeflow
