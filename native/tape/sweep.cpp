#include "tape/sweep.h"

#include <algorithm>
#include <unordered_map>

#include "hooks.h"

namespace tapeflow {
namespace {

// While it lives, `backward_origin` tells errors whose derivative this thread is computing.
struct Undoing {
  static inline thread_local PyObject* origin = Py_None;
  PyObject* outer;
  explicit Undoing(PyObject* now) : outer(std::exchange(origin, now)) {}
  ~Undoing() { origin = outer; }
};

// The part of a table's cotangent that lookups gave, as pairs of values and indices.
struct Rows {
  Ref type;
  Refs pairs;
};

class Sweep {
 public:
  Sweep(const Entries& all, const Refs& sources) {
    for (const Ref& source : sources) sources_.insert(serial_of(source.get()));
    needed_ = sources_;
    for (const auto& entry : all) {
      auto outputs = entry->serials.begin() + entry->input_count;
      if (std::none_of(entry->serials.begin(), outputs,
                       [&](uint64_t s) { return needed_.count(s); }))
        continue;
      needed_.insert(outputs, entry->serials.end());
      entries_.push_back(entry);
    }
  }

  void add(uint64_t serial, Ref cotangent) {
    Ref& sum = cotangents_[serial];
    sum = sum ? call_python(hooks.accumulate, sum.get(), cotangent.get()) : std::move(cotangent);
  }

  void run() {
    for (auto entry = entries_.rbegin(); entry != entries_.rend(); ++entry) step(**entry);
  }

  // A source's cotangent: a tensor, IndexedSlices, or nothing.
  Ref result(uint64_t serial) {
    auto rows = rows_.find(serial);
    if (rows != rows_.end() && !cotangents_.count(serial)) {
      return call_python(hooks.slices_of, rows->second.type.get(),
                         to_tuple(rows->second.pairs).get());
    }
    densify(serial);
    return find(serial);
  }

 private:
  Ref find(uint64_t serial) const {
    auto found = cotangents_.find(serial);
    return found == cotangents_.end() ? Ref() : found->second;
  }

  void densify(uint64_t serial) {
    auto rows = rows_.extract(serial);
    if (!rows) return;
    Ref dense = find(serial);
    cotangents_[serial] =
        call_python(hooks.sum_rows, rows.mapped().type.get(), to_tuple(rows.mapped().pairs).get(),
                    dense ? dense.get() : Py_None);
  }

  // The state of each input and output, and then whether the sweep is eager. They select the
  // backward executable: see autodiff/vjp.py.
  enum State : char { kAbsent, kWanted, kHasCotangent };

  std::string states_of(const Entry& entry) const {
    std::string states(entry.serials.size(), kAbsent);
    for (size_t i = 0; i < states.size(); ++i) {
      auto position = entry.serials.begin() + i;
      // An input that is passed twice hands its sum so far to one of the two places.
      if (cotangents_.count(*position) &&
          std::find(entry.serials.begin(), position, *position) == position) {
        states[i] = kHasCotangent;
      } else if (i < entry.input_count && needed_.count(*position)) {
        states[i] = kWanted;
      }
    }
    states.push_back(!context().trace);
    return states;
  }

  static Ref backward_of(Executable* executable, const std::string& states) {
    Ref key = Ref::steal(PyBytes_FromStringAndSize(states.data(), states.size()));
    Ref known = Ref::borrow(PyDict_GetItem(executable->derived, key.get()));
    return known ? known : call_python(hooks.derive_backward, executable, key.get());
  }

  // Takes the sum out of the table, so that the backward executable can add to it in place.
  Ref take(uint64_t serial, bool is_output) {
    Ref cotangent = find(serial);
    if (!is_output || !sources_.count(serial)) cotangents_.erase(serial);
    return cotangent;
  }

  void step(const Entry& entry) {
    auto outputs = entry.serials.begin() + entry.input_count;
    if (!rows_.empty() && !pass_rows(entry))
      std::for_each(outputs, entry.serials.end(), [&](auto s) { densify(s); });
    if (std::none_of(outputs, entry.serials.end(),
                     [&](uint64_t s) { return cotangents_.count(s); }))
      return;
    Undoing undoing(entry.origin.get());
    entry.is_rule ? apply_rule(entry) : apply_executable(entry);
  }

  // Keeps rows sparse on their way through an identity, such as the read of a variable.
  bool pass_rows(const Entry& entry) {
    uint64_t output = entry.serials.back();
    if (entry.is_rule || !rows_.count(output) || sources_.count(output) ||
        call_python(hooks.is_identity, entry.executable.get()).get() != Py_True)
      return false;
    Rows moved = std::move(rows_.extract(output).mapped());
    Rows& rows = rows_[entry.serials.front()];
    rows.type = moved.type;
    rows.pairs.insert(rows.pairs.end(), moved.pairs.begin(), moved.pairs.end());
    return true;
  }

  void apply_rule(const Entry& entry) {
    Refs cotangents;
    for (size_t i = entry.input_count; i < entry.serials.size(); ++i) {
      cotangents.push_back(take(entry.serials[i], true));
    }
    Refs found = to_refs(call_python(entry.executable.get(), to_tuple(cotangents).get()).get());
    for (size_t i = 0; i < std::min(found.size(), entry.input_count); ++i) {
      if (found[i].get() != Py_None && needed_.count(entry.serials[i]))
        add(entry.serials[i], std::move(found[i]));
    }
  }

  void apply_executable(const Entry& entry) {
    size_t count = entry.serials.size();
    Ref backward = backward_of(entry.executable.as<Executable>(), states_of(entry));
    PyObject *picks = PyTuple_GET_ITEM(backward.get(), 1),
             *targets = PyTuple_GET_ITEM(backward.get(), 2);
    if (PyTuple_GET_SIZE(targets) == 0) return;
    Refs arguments(PyTuple_GET_SIZE(picks));
    for (size_t i = 0; i < arguments.size(); ++i) {
      size_t pick = to_int(PyTuple_GET_ITEM(picks, i));
      arguments[i] = pick < count
                         ? entry.values[pick]
                         : take(entry.serials[pick - count], pick - count >= entry.input_count);
      if (!arguments[i])
        raise(PyExc_RuntimeError, "the tape did not keep a value that a gradient needs");
    }
    Executable* executable = as_executable(PyTuple_GET_ITEM(backward.get(), 0));
    Refs results = call(executable, std::move(arguments), entry.origin.get());
    for (Py_ssize_t i = 0, next = 0; i < PyTuple_GET_SIZE(targets); ++i) {
      PyObject* target = PyTuple_GET_ITEM(targets, i);
      if (PyLong_CheckExact(target)) {
        add(entry.serials[to_int(target)], std::move(results.at(next++)));
        continue;
      }
      // (input, type) takes two results: some rows of its cotangent, and their indices.
      Rows& rows = rows_[entry.serials[to_int(PyTuple_GET_ITEM(target, 0))]];
      rows.type = Ref::borrow(PyTuple_GET_ITEM(target, 1));
      rows.pairs.push_back(to_tuple({results.at(next), results.at(next + 1)}));
      next += 2;
    }
  }

  Entries entries_;
  Serials sources_, needed_;
  std::unordered_map<uint64_t, Ref> cotangents_;
  std::unordered_map<uint64_t, Rows> rows_;
};

PyObject* backward_origin(PyObject*, PyObject*) { return Py_NewRef(Undoing::origin); }

Extension extension([](PyObject* module) {
  static PyMethodDef functions[] = {{"backward_origin", backward_origin, METH_NOARGS, nullptr}, {}};
  check(PyModule_AddFunctions(module, functions) == 0);
});

}  // namespace

Refs sweep(const Entries& entries, const Refs& targets, const Refs& cotangents, Refs sources) {
  Sweep pass(entries, sources);
  for (size_t i = 0; i < targets.size(); ++i)
    pass.add(serial_of(targets[i].get()), cotangents.at(i));
  pass.run();
  for (Ref& source : sources) source = pass.result(serial_of(source.get()));
  return sources;
}

}  // namespace tapeflow
