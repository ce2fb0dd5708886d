// One Python thread fills a queue, and its worker empties it without the GIL. Whatever needs the
// GIL to be freed is left in the ring for the Python thread, so that the worker never waits for it.
//
// `pushed_` publishes a task, `Pending::finished` its results, and `finished_` its place in the
// ring. A thread writes one of these and then reads `sleepers_`, while a sleeper does the reverse,
// so they all need sequential consistency.
#include "executor/queue.h"

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "executor/program.h"
#include "hooks.h"
#include "processor.h"

namespace tapeflow {
namespace {

using namespace std::chrono_literals;

constexpr uint64_t kCapacity = 256;
constexpr auto kSpinTime = 100us;
constexpr auto kSignalInterval = 50ms;

struct Error {
  PyObject* exception = nullptr;
  bool cleared = false;
  ~Error() {
    HoldGil gil;
    Py_XDECREF(exception);
  }
  [[noreturn]] void raise() const {
    PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(exception)), exception);
    throw PythonError{};
  }
};

class Queue;

// The result of a task. It has both a value and an error if it is a fallback.
struct Pending : Storage {
  Queue* queue;  // Valid until finished.
  std::atomic<bool> finished{false};
  Buffer value;
  std::shared_ptr<Error> error;
};

void destroy_pending(Storage* storage) { delete static_cast<Pending*>(storage); }

Pending* as_pending(const Buffer& buffer) {
  Storage* storage = buffer.storage();
  return storage && storage->destroy == destroy_pending ? static_cast<Pending*>(storage) : nullptr;
}

// Where the user called an op. Finding the line is slow, so that waits for an error.
struct CallSite {
  Ref code;
  int offset = 0;

  static CallSite current() {
    PyObject* package = hooks.package_folder;
    CallSite site;
    for (Ref frame = Ref::borrow(PyEval_GetFrame()); frame;) {
      auto* inner = frame.as<PyFrameObject>();
      site = {Ref::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(inner))),
              PyFrame_GetLasti(inner)};
      PyObject* file = site.code.as<PyCodeObject>()->co_filename;
      if (PyUnicode_Tailmatch(file, package, 0, PY_SSIZE_T_MAX, -1) != 1) break;
      auto* outer = reinterpret_cast<PyObject*>(PyFrame_GetBack(inner));
      frame = outer ? Ref::steal(outer) : Ref();
    }
    return site;
  }

  // Turns the C++ exception in flight into a Python one that names this place.
  std::shared_ptr<Error> capture() const {
    HoldGil gil;
    translate_exception();
    auto error = std::make_shared<Error>();
    PyObject *type, *traceback;
    PyErr_Fetch(&type, &error->exception, &traceback);
    PyErr_NormalizeException(&type, &error->exception, &traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    if (auto* place = code.as<PyCodeObject>()) {
      Py_XDECREF(PyObject_CallFunction(hooks.name_call_site, "OOi", error->exception,
                                       place->co_filename, PyCode_Addr2Line(place, offset)));
      PyErr_Clear();
    }
    return error;
  }
};

struct Task {
  Ref program;  // Empty to choose the first of two inputs that has a value.
  std::vector<Buffer> inputs, outputs;
  CallSite site;
};

// The data of an input, taken out of the task where that lets the program write over it.
Buffer take_input(Buffer& input) {
  if (input.storage()->capacity) return std::move(input);
  Pending* pending = as_pending(input);
  if (!pending) return input;  // Someone else's memory, which only the GIL may free.
  Buffer value = pending->value;
  input = Buffer();
  return value;
}

class Queue : public std::enable_shared_from_this<Queue> {
 public:
  bool open() const { return !closed_; }

  // Shares a tensor's buffer with a task. Only this queue's own results may still be pending.
  Buffer input(PyObject* object) {
    Pending* pending = is_eager(object) ? as_pending(as_tensor(object)->buffer) : nullptr;
    bool ordered = pending && (pending->queue == this || pending->finished);
    return (ordered ? as_tensor(object) : as_eager(object))->buffer;
  }

  Buffer output() {
    auto* pending = new Pending;
    pending->destroy = destroy_pending;
    pending->queue = this;
    return Buffer(pending, nullptr);
  }

  void push(Task task) {
    if (!worker_.joinable()) worker_ = std::thread(&Queue::serve, this, PyInterpreterState_Get());
    retire();
    while (pushed_ - retired_ == kCapacity) {
      wait([&] { return pushed_ - finished_ <= kCapacity / 2; });
      retire();
    }
    ring_[pushed_ % kCapacity] = std::move(task);
    ++pushed_;
    notify();
  }

  // Blocks a Python thread, which still sees signals.
  template <class Condition>
  void wait(Condition done) {
    auto alive = shared_from_this();
    while (!done()) {
      if (orphaned_) throw Failure{"FailedPreconditionError", "another process was to run this op"};
      {
        ReleaseGil released;
        await(done);
      }
      check(PyErr_CheckSignals() == 0);
    }
  }

  void drain() {
    wait([this, target = pushed_.load()] { return finished_ >= target; });
    retire();
  }

  void synchronize() {
    empty();
    if (error_) error_->raise();
  }

  void clear_error() {
    empty();
    forget_error();
  }

  // Cancels the tasks that have not started, and ends the worker.
  void close() {
    if (closed_.exchange(true)) return;
    notify();
    if (worker_.joinable()) {
      ReleaseGil released;
      worker_.join();
    }
    retire();
    forget_error();
  }

  // What takes over in a forked child, which has no worker and must not touch this one's locks.
  std::shared_ptr<Queue> successor() {
    new auto(shared_from_this());
    orphaned_ = true;
    auto next = std::make_shared<Queue>();
    if (finished_ == pushed_) next->error_ = error_;
    next->closed_ = closed_.load();
    return next;
  }

 private:
  // Waits until `error_` is no longer the worker's. Signal handlers and finalizers run during a
  // drain, and may queue more. Only for the thread that fills the queue.
  void empty() {
    do drain();
    while (finished_ < pushed_);
  }

  void forget_error() {
    if (auto error = std::move(error_)) error->cleared = true;
  }

  // Frees what finished tasks still hold. That may run Python code, which may queue more.
  void retire() {
    while (retired_ < finished_) Task gone = std::move(ring_[retired_++ % kCapacity]);
  }

  template <class Condition>
  bool await(Condition done) {
    auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (std::chrono::steady_clock::now() < deadline) {
      if (done()) return true;
      std::this_thread::yield();  // The other side may be waiting for this very core.
    }
    std::unique_lock<std::mutex> lock(mutex_);
    ++sleepers_;
    bool happened = changed_.wait_for(lock, kSignalInterval, done);
    --sleepers_;
    return happened;
  }

  void notify() {
    if (sleepers_ == 0) return;
    std::lock_guard<std::mutex> lock(mutex_);
    changed_.notify_all();
  }

  void serve(PyInterpreterState* interpreter) {
    // One state for the worker's whole life, so that the exception of a host call outlasts it.
    PyThreadState* state = PyThreadState_New(interpreter);
    while (!closed_ || finished_ < pushed_) {
      if (finished_ == pushed_) {
        await([&] { return closed_ || finished_ < pushed_; });
        continue;
      }
      Task& task = ring_[finished_ % kCapacity];
      task.program ? run(task) : choose(task);
      for (Buffer& output : task.outputs) as_pending(output)->finished = true;
      task.outputs.clear();
      ++finished_;
      notify();
    }
    PyEval_RestoreThread(state);
    PyThreadState_Clear(state);
    PyThreadState_DeleteCurrent();
  }

  static bool failed(const Buffer& input) {
    Pending* pending = as_pending(input);
    return pending && !pending->value.storage();
  }

  // After an error, every task fails with it until it is cleared.
  void run(Task& task) {
    for (const Buffer& input : task.inputs) {
      if (!error_ && failed(input)) error_ = as_pending(input)->error;
    }
    try {
      if (!error_) execute(task);
    } catch (const std::exception&) {
      error_ = task.site.capture();
    } catch (const Failure&) {
      error_ = task.site.capture();
    } catch (const PythonError&) {
      error_ = task.site.capture();
    }
    for (Buffer& output : task.outputs) as_pending(output)->error = error_;
  }

  void execute(Task& task) {
    if (closed_) throw Failure{"OpError", "the op was cancelled before it ran"};
    Scratch<Buffer, 4> inputs(task.inputs.size()), results(task.outputs.size());
    for (size_t i = 0; i < task.inputs.size(); ++i) inputs[i] = take_input(task.inputs[i]);
    see_new_code();
    as_program(task.program.get()).run(inputs.data(), results.data());
    for (size_t i = 0; i < task.outputs.size(); ++i) {
      as_pending(task.outputs[i])->value = std::move(results[i]);
    }
  }

  void choose(Task& task) {
    bool falls_back = failed(task.inputs[0]);
    if (falls_back && !error_) error_ = as_pending(task.inputs[0])->error;
    Buffer values[] = {take_input(task.inputs[0]), take_input(task.inputs[1])};
    Pending* result = as_pending(task.outputs[0]);
    result->value = std::move(values[falls_back]);
    result->error = error_;
  }

  Task ring_[kCapacity];
  uint64_t retired_ = 0;
  bool orphaned_ = false;
  std::thread worker_;
  alignas(64) std::atomic<uint64_t> pushed_{0};
  alignas(64) std::atomic<uint64_t> finished_{0};
  std::shared_ptr<Error> error_;  // The worker's, except while the queue is empty.
  alignas(64) std::atomic<bool> closed_{false};
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
};

struct QueueObject {
  PyObject_HEAD std::shared_ptr<Queue> queue;
};

std::shared_ptr<Queue>& queue_in(PyObject* object) {
  return reinterpret_cast<QueueObject*>(object)->queue;
}

PyObject* queue_new(PyTypeObject* cls, PyObject*, PyObject*) {
  return guarded([&] {
    auto queue = std::make_shared<Queue>();
    Ref result = Ref::steal(cls->tp_alloc(cls, 0));
    new (&queue_in(result.get())) std::shared_ptr<Queue>(std::move(queue));
    return result;
  });
}

void queue_dealloc(PyObject* self) {
  queue_in(self)->close();
  queue_in(self).~shared_ptr();
  free_object(self);
}

template <void (Queue::*action)()>
PyObject* queue_method(PyObject* self, PyObject*) {
  return guarded([&] {
    (*queue_in(self).*action)();
    return none();
  });
}

PyObject* queue_restart(PyObject* self, PyObject*) {
  return guarded([&] {
    queue_in(self) = queue_in(self)->successor();
    return none();
  });
}

Extension extension([](PyObject* module) {
  static PyMethodDef methods[] = {
      {"drain", queue_method<&Queue::drain>, METH_NOARGS, nullptr},
      {"synchronize", queue_method<&Queue::synchronize>, METH_NOARGS, nullptr},
      {"clear_error", queue_method<&Queue::clear_error>, METH_NOARGS, nullptr},
      {"close", queue_method<&Queue::close>, METH_NOARGS, nullptr},
      {"restart", queue_restart, METH_NOARGS, nullptr},
      {}};
  PyType_Slot slots[] = {{Py_tp_new, slot(queue_new)},
                         {Py_tp_dealloc, slot(queue_dealloc)},
                         {Py_tp_methods, methods},
                         {}};
  add_type(module, "tapeflow._src._native.Queue", sizeof(QueueObject), 0, slots);
});

}  // namespace

bool is_open(PyObject* queue) { return queue_in(queue)->open(); }

Refs enqueue(PyObject* object, Ref program_object, const Refs& inputs) {
  Queue& queue = *queue_in(object);
  const Program& program = as_program(program_object.get());
  program.check_inputs(inputs);
  Task task{std::move(program_object), {}, {}, CallSite::current()};
  task.inputs.reserve(inputs.size());
  for (const Ref& input : inputs) task.inputs.push_back(queue.input(input.get()));
  Refs outputs;
  for (TensorType* type : program.output_types) {
    outputs.push_back(make_tensor(type, task.outputs.emplace_back(queue.output())));
  }
  queue.push(std::move(task));
  return outputs;
}

Buffer enqueue_choice(PyObject* object, Tensor* tensor, Tensor* fallback) {
  Queue& queue = *queue_in(object);
  Buffer result = queue.output();
  Task task{Ref(), {}, {result}, {}};
  for (Tensor* input : {tensor, fallback}) {
    task.inputs.push_back(queue.input(reinterpret_cast<PyObject*>(input)));
  }
  queue.push(std::move(task));
  return result;
}

void synchronize(PyObject* queue) { queue_in(queue)->synchronize(); }

bool is_pending(const Tensor* tensor) { return as_pending(tensor->buffer); }

void settle(Tensor* tensor) {
  Buffer held = tensor->buffer;  // Another thread may settle the tensor meanwhile.
  Pending* pending = as_pending(held);
  if (!pending->finished) pending->queue->wait([&] { return pending->finished.load(); });
  if (pending->error && !(pending->error->cleared && pending->value.storage())) {
    pending->error->raise();
  }
  tensor->buffer = pending->value;
}

}  // namespace tapeflow
