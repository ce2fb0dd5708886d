// Loops and branches, which run other programs, and the stacks that loops read and fill.
#include <algorithm>
#include <chrono>
#include <cstring>

#include "executor/program.h"

namespace tapeflow {
namespace {

// An opaque stack, in which an empty buffer stands for zeros. It has no capacity, so no kernel ever
// writes to it.
struct Stack : Storage {
  std::vector<Buffer> items;
};

Buffer new_stack() {
  auto* stack = new Stack;
  stack->destroy = [](Storage* storage) { delete static_cast<Stack*>(storage); };
  return Buffer(stack, nullptr);
}

std::vector<Buffer>& items_of(const Buffer& stack) {
  return static_cast<Stack*>(stack.storage())->items;
}

template <class T>
T load(const Buffer& scalar) {
  T value;
  std::memcpy(&value, scalar.data(), sizeof value);
  return value;
}

Buffer count_buffer(int64_t count) {
  Buffer buffer = allocate(sizeof count);
  std::memcpy(buffer.data(), &count, sizeof count);
  return buffer;
}

struct StackLayout {
  enum Kind { kDense, kOfTensors, kOfStacks };
  int64_t kind, item_bytes;

  Buffer make(int64_t length) const {
    return kind == kDense ? allocate(length * item_bytes) : new_stack();
  }

  Buffer read(const Buffer& stack, int64_t position) const {
    if (kind == kDense) {
      Buffer item = stack;
      item.advance(position * item_bytes);
      return item;
    }
    const std::vector<Buffer>& items = items_of(stack);
    if (size_t(position) < items.size() && items[position].storage()) return items[position];
    if (kind == kOfStacks) return new_stack();
    Buffer zeros = allocate(item_bytes);
    std::memset(zeros.data(), 0, item_bytes);
    return zeros;
  }

  void write(const Buffer& stack, int64_t position, Buffer item) const {
    if (kind != kDense) {
      std::vector<Buffer>& items = items_of(stack);
      if (items.size() <= size_t(position)) items.resize(position + 1);
      items[position] = std::move(item);
    } else if (item_bytes) {
      std::memcpy(stack.data() + position * item_bytes, item.data(), item_bytes);
    }
  }
};

std::vector<StackLayout> to_layouts(PyObject* sequence) {
  std::vector<StackLayout> layouts;
  for (const Ref& item : to_refs(sequence)) {
    std::vector<int64_t> pair = to_ints(item.get());
    layouts.push_back({pair.at(0), pair.at(1)});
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
    if (now < due_) return;
    due_ = now + std::chrono::milliseconds(50);
    HoldGil gil;
    check(PyErr_CheckSignals() == 0);
  }

 private:
  using Clock = std::chrono::steady_clock;
  int countdown_ = 0;
  Clock::time_point looked_, due_;
};

struct Control : Instruction {
  std::vector<Place> places;
  std::vector<int64_t> last_use, targets;

  void read_site(PyObject* place_list, PyObject* flags, PyObject* target_list) {
    places = to_places(place_list);
    last_use = to_ints(flags);
    targets = to_ints(target_list);
  }

  // Empties the slots that nothing reads later, so that their buffers can be written in place.
  void take_operands(Buffer* slots, Buffer* operands) const {
    for (size_t i = 0; i < places.size(); ++i) operands[i] = places[i].share(slots);
    for (size_t i = 0; i < places.size(); ++i) {
      if (last_use[i]) slots[places[i].slot] = Buffer();
    }
  }
};

// ("loop", body, places, last uses, result slots, carries, conditional, reverse, layouts of the
// sliced stacks, layouts of the new stacks). See Form in control_flow/signature.py.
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

// ("branch", programs, places, last uses, result slots): the first operand picks the program.
struct Branch : Control {
  std::vector<const Program*> arms;

  explicit Branch(PyObject* args) {
    PyObject *programs, *place_list, *flags, *target_list;
    check(PyArg_ParseTuple(args, "OOOO", &programs, &place_list, &flags, &target_list));
    for (const Ref& program : to_refs(programs)) arms.push_back(&as_program(program.get()));
    read_site(place_list, flags, target_list);
  }

  void run(Buffer* slots) const override {
    Scratch<Buffer, 16> operands(places.size()), outputs(targets.size());
    take_operands(slots, operands.data());
    arms.at(load<int32_t>(operands[0]))->run(operands.data() + 1, outputs.data());
    for (size_t i = 0; i < targets.size(); ++i) slots[targets[i]] = std::move(outputs[i]);
  }
};

// (name, places, last uses, result slots, bytes of an item, message): the operands start with a
// stack and a position in it.
struct ItemAccess : Control {
  StackLayout layout{StackLayout::kOfTensors, 0};
  const char* out_of_range;

  explicit ItemAccess(PyObject* args) {
    PyObject *place_list, *flags, *target_list;
    long long bytes;
    check(
        PyArg_ParseTuple(args, "OOOLs", &place_list, &flags, &target_list, &bytes, &out_of_range));
    read_site(place_list, flags, target_list);
    layout.item_bytes = bytes;
  }

  int64_t position_in(const Buffer& scalar) const {
    int64_t position = load<int64_t>(scalar);
    if (position < 0 || position >> 31) throw Failure{"InvalidArgumentError", out_of_range};
    return position;
  }
};

struct GetItem : ItemAccess {
  using ItemAccess::ItemAccess;
  void run(Buffer* slots) const override {
    Buffer operands[2];
    take_operands(slots, operands);
    slots[targets[0]] = layout.read(operands[0], position_in(operands[1]));
  }
};

struct PutItem : ItemAccess {
  using ItemAccess::ItemAccess;
  void run(Buffer* slots) const override {
    Buffer operands[3];
    take_operands(slots, operands);
    int64_t position = position_in(operands[1]);
    Buffer stack = std::move(operands[0]);
    // The allocator refuses a size that the machine cannot hold, where a vector would not.
    if (size_t(position) > 2 * items_of(stack).size() + 1024) allocate(2 * position * sizeof stack);
    if (stack.storage()->shares.load(std::memory_order_acquire) > 1) {
      Buffer copy = new_stack();
      items_of(copy) = items_of(stack);
      stack = std::move(copy);
    }
    layout.write(stack, position, std::move(operands[2]));
    slots[targets[0]] = std::move(stack);
  }
};

// ("empty_stack", slot)
struct EmptyStack : Instruction {
  long long target;
  explicit EmptyStack(PyObject* args) { check(PyArg_ParseTuple(args, "L", &target)); }
  void run(Buffer* slots) const override { slots[target] = new_stack(); }
};

// ("stack_length", slot of the stack, slot)
struct StackLength : Instruction {
  long long source, target;
  explicit StackLength(PyObject* args) { check(PyArg_ParseTuple(args, "LL", &source, &target)); }
  void run(Buffer* slots) const override {
    slots[target] = count_buffer(items_of(slots[source]).size());
  }
};

InstructionKind<Loop> loop_kind("loop");
InstructionKind<Branch> branch_kind("branch");
InstructionKind<GetItem> get_item_kind("get_item");
InstructionKind<PutItem> put_item_kind("put_item");
InstructionKind<EmptyStack> empty_stack_kind("empty_stack");
InstructionKind<StackLength> stack_length_kind("stack_length");

}  // namespace
}  // namespace tapeflow
