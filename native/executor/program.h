// The executor. A program is a list of instructions over numbered slots, each holding a buffer.
#pragma once

#include <memory>

#include "tensor/tensor.h"

namespace tapeflow {

// A position in a slot's buffer.
struct Place {
  int64_t slot, offset;
  char* in(const Buffer* slots) const { return slots[slot].data() + offset; }
  Buffer share(const Buffer* slots) const {
    Buffer buffer = slots[slot];
    buffer.advance(offset);
    return buffer;
  }
};

// Reads a sequence of (slot, offset) pairs.
std::vector<Place> to_places(PyObject* sequence);
std::vector<TensorType*> to_types(PyObject* sequence);

// Instructions may run without the GIL and on many threads at once, each with its own slots. They
// may borrow Python objects from their description, which the program keeps alive.
struct Instruction {
  virtual ~Instruction() = default;
  virtual void run(Buffer* slots) const = 0;
  virtual bool borrows() const { return true; }
};

// The commonest instructions keep what they need themselves, so that their descriptions can go. A
// new shape then leaves few objects for Python's collector to count.
struct SelfContained : Instruction {
  bool borrows() const final { return false; }
};

// A static InstructionKind<T>("name") lets Python write ("name", *arguments), built as
// T(arguments).
using InstructionFactory = std::shared_ptr<const Instruction> (*)(PyObject* arguments);
void register_instruction(const char* name, InstructionFactory factory);

// Parses a description, for an instruction that holds another.
std::shared_ptr<const Instruction> make_instruction(PyObject* description);

template <class T>
struct InstructionKind {
  explicit InstructionKind(const char* name) {
    register_instruction(name, [](PyObject* arguments) -> std::shared_ptr<const Instruction> {
      return std::make_shared<T>(arguments);
    });
  }
};

// An array that lives on the stack while it is short.
template <class T, size_t kInline>
class Scratch {
 public:
  explicit Scratch(size_t size) : heap_(size > kInline ? new T[size] : nullptr) {}
  T* data() { return heap_ ? heap_.get() : local_; }
  T& operator[](size_t i) { return data()[i]; }

 private:
  T local_[kInline];
  std::unique_ptr<T[]> heap_;
};

// The running program's table of sizes, which lies before its first slot.
inline const int64_t* size_table(const Buffer* slots) {
  return reinterpret_cast<const int64_t*>(slots[-1].data());
}

// The first slots hold the inputs, and the next ones the constants.
struct Program {
  size_t slot_count = 0;
  SmallVector<TensorType*> input_types, output_types;
  SmallVector<Buffer> constants;
  SmallVector<std::shared_ptr<const Instruction>> instructions;
  SmallVector<Place> outputs;
  SmallVector<int64_t> sizes;  // The table of an instance: see backends/cpu/size_table.py.
  bool releases_gil = false;

  // Kernels trust their types, so this is what keeps a mistake above from corrupting memory.
  void check_inputs(const Refs& inputs) const;
  // Moves from `inputs`, so that an input which nothing else shares can be written in place.
  void run(Buffer* inputs, Buffer* results) const;
};

bool is_program(PyObject* object);
const Program& as_program(PyObject* object);

// Runs a program on tensors. One that only `inputs` refers to gives up its buffer.
Refs run_program(const Program& program, Refs& inputs);

}  // namespace tapeflow
