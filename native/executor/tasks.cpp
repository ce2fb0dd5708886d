// Runs a program for each index, on all threads. See compiler/passes/blocking/tasks.py.
#include <algorithm>

#include "executor/control.h"
#include "executor/pool.h"

namespace tapeflow {
namespace {

// ("tasks", body, places, last uses, result slots, count, bytes of each result of the body)
class Tasks : public Control {
 public:
  explicit Tasks(PyObject* args) {
    PyObject *program, *place_list, *flags, *target_list, *sizes;
    check(PyArg_ParseTuple(args, "OOOOLO", &program, &place_list, &flags, &target_list, &count_,
                           &sizes));
    body_ = &as_program(program);
    read_site(place_list, flags, target_list);
    bytes_ = to_ints(sizes);
  }

  void run(Buffer* slots) const override {
    Scratch<Buffer, 16> operands(places.size());
    take_operands(slots, operands.data());
    for (size_t i = 0; i < targets.size(); ++i) slots[targets[i]] = allocate(count_ * bytes_[i]);
    std::atomic<bool> failed{false};
    parallel_for(count_, true, [&](int64_t task) {
      if (failed) return;  // So Ctrl-C waits for no more than the tasks that are running.
      try {
        run_one(task, operands.data(), slots);
      } catch (...) {
        failed = true;
        throw;
      }
    });
  }

 private:
  void run_one(int64_t task, const Buffer* operands, const Buffer* slots) const {
    Scratch<Buffer, 16> inputs(places.size() + 1), results(targets.size());
    inputs[0] = count_buffer(task);
    std::copy_n(operands, places.size(), inputs.data() + 1);
    body_->run(inputs.data(), results.data());
    for (size_t i = 0; i < targets.size(); ++i) {
      if (!bytes_[i]) continue;
      std::memcpy(slots[targets[i]].data() + task * bytes_[i], results[i].data(), bytes_[i]);
    }
  }

  const Program* body_;
  long long count_;
  std::vector<int64_t> bytes_;
};

InstructionKind<Tasks> tasks_kind("tasks");

}  // namespace
}  // namespace tapeflow
