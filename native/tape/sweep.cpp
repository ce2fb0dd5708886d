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

// Which inputs each output of an entry is connected to. See `links_of` in autodiff/dependence.py.
class Links {
 public:
  explicit Links(const Entry& entry) : width_(entry.input_count) {
    if (entry.is_rule) return;
    Executable* executable = entry.executable.as<Executable>();
    if (executable->generic) executable = executable->generic;
    tables_ = Ref::borrow(PyDict_GetItem(derived_of(executable), Py_None));
    if (!tables_) tables_ = call_python(hooks.links_of, executable);
  }

  // Nothing is known of a rule before it runs, so it may have any derivative.
  bool depends(size_t output, size_t input) const { return !tables_ || flag(0, output, input); }
  bool tied(size_t output, size_t input) const { return tables_ && flag(1, output, input); }

 private:
  bool flag(int which, size_t output, size_t input) const {
    PyObject* table = PyTuple_GET_ITEM(tables_.get(), which);
    size_t position = output * width_ + input;
    return position < size_t(PyBytes_GET_SIZE(table)) && PyBytes_AS_STRING(table)[position];
  }

  Ref tables_;
  size_t width_;
};

// By serial number, what gives the value that a backward pass takes in place of a tensor. See
// transforms/stand_ins.py.
PyObject* stand_ins;

Ref present_value(const Ref& value) {
  if (!value || PyDict_GET_SIZE(stand_ins) == 0) return value;
  Ref serial = Ref::steal(PyLong_FromUnsignedLongLong(serial_of(value.get())));
  Ref resolve = Ref::borrow(PyDict_GetItem(stand_ins, serial.get()));
  if (!resolve) return value;
  Ref found = Ref::steal(PyObject_CallNoArgs(resolve.get()));
  return found.get() == Py_None ? value : found;
}

class Sweep {
 public:
  Sweep(const Entries& all, const Refs& sources) {
    for (const Ref& source : sources) sources_.insert(serial_of(source.get()));
    needed_ = sources_;
    // By position, since finding links runs Python code, which may change the tape.
    for (size_t i = 0; i < all.size(); ++i) {
      std::shared_ptr<Entry> entry = all[i];
      if (mark_needed(*entry)) entries_.push_back(std::move(entry));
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
  // Notes the outputs that have a derivative in a source, and tells whether there is any.
  bool mark_needed(const Entry& entry) {
    moving_.clear();
    for (size_t i = 0; i < entry.input_count; ++i) {
      if (needed_.count(entry.serials[i])) moving_.push_back(i);
    }
    if (moving_.empty()) return false;
    Links links(entry);
    bool found = false;
    for (size_t k = 0; entry.input_count + k < entry.serials.size(); ++k) {
      if (std::none_of(moving_.begin(), moving_.end(), [&](auto i) { return links.depends(k, i); }))
        continue;
      needed_.insert(entry.serials[entry.input_count + k]);
      found = true;
    }
    return found;
  }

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
    Ref known = Ref::borrow(PyDict_GetItem(derived_of(executable), key.get()));
    if (known) return known;
    known = from_templates(executable, key.get());
    if (!known) return call_python(hooks.derive_backward, executable, key.get());
    check(PyDict_SetItem(derived_of(executable), key.get(), known.get()) == 0);
    return known;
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
                         ? present_value(entry.values[pick])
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
  std::vector<size_t> moving_;  // Scratch space for `mark_needed`.
  std::unordered_map<uint64_t, Ref> cotangents_;
  std::unordered_map<uint64_t, Rows> rows_;
};

PyObject* backward_origin(PyObject*, PyObject*) { return Py_NewRef(Undoing::origin); }

PyObject* get_stand_ins(PyObject*, PyObject*) { return Py_NewRef(stand_ins); }

Extension extension([](PyObject* module) {
  stand_ins = Ref::steal(PyDict_New()).release();
  static PyMethodDef functions[] = {{"backward_origin", backward_origin, METH_NOARGS, nullptr},
                                    {"stand_ins", get_stand_ins, METH_NOARGS, nullptr},
                                    {}};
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

Serials tied_to(Entries entries, const Refs& targets) {
  Serials reached, tied;  // By any path, and by one that passes through a tie.
  for (const Ref& target : targets) reached.insert(serial_of(target.get()));
  for (auto next = entries.rbegin(); next != entries.rend(); ++next) {
    const Entry& entry = **next;
    for (size_t k = 0; entry.input_count + k < entry.serials.size(); ++k) {
      uint64_t output = entry.serials[entry.input_count + k];
      if (!reached.count(output)) continue;
      Links links(entry);
      bool behind_tie = tied.count(output);
      for (size_t i = 0; i < entry.input_count; ++i) {
        bool depends = links.depends(k, i), ties = links.tied(k, i) || (depends && behind_tie);
        if (depends || ties) reached.insert(entry.serials[i]);
        if (ties) tied.insert(entry.serials[i]);
      }
    }
  }
  return tied;
}

}  // namespace tapeflow
