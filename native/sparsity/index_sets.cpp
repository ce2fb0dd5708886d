// A pool of immutable sets of indices, each named by a number. See transforms/sparsity/facts.py.
#include <iterator>
#include <unordered_map>

#include "sparsity/groups.h"

namespace tapeflow {
namespace {

// Sets 0 and 1 are both empty, and their union is 1. Set i + 2 starts as {i}.
constexpr int32_t kEmptySets = 2;
constexpr size_t kWorthRemembering = 32;  // Members. Smaller unions are quicker to make again.

class Pool {
 public:
  Pool(int32_t count, size_t limit) : limit_(limit), members_(count), marked_(count) {
    std::iota(members_.begin(), members_.end(), 0);
    spans_.resize(count + size_t{kEmptySets});
    for (int32_t i = 0; i < count; ++i) spans_[i + kEmptySets] = {size_t(i), 1};
  }

  size_t names() const { return spans_.size(); }
  size_t stored() const { return members_.size(); }

  Range operator[](int32_t set) const {
    const int32_t* first = members_.data() + spans_[set].start;
    return {first, first + spans_[set].size};
  }

  void check_room(size_t count) const {
    if (count > limit_) throw Failure{"ResourceExhaustedError", "the pattern is too large"};
  }

  // The union of `sets`. If one of them holds all the others, it is the first such.
  int32_t unite(std::vector<int32_t>& sets) {
    int32_t largest = 0;
    for (int32_t set : sets) {
      if (largest == 0 || spans_[set].size > spans_[largest].size) largest = set;
    }
    auto adds_nothing = [&](int32_t set) { return set < kEmptySets || set == largest; };
    sets.erase(std::remove_if(sets.begin(), sets.end(), adds_nothing), sets.end());
    if (sets.empty()) return largest;
    if (sets.size() > 1) return unite_many(largest, sets);
    if (spans_[sets[0]].size < kWorthRemembering) return unite_two(largest, sets[0]);
    auto [entry, is_new] = unions_.try_emplace(uint64_t(largest) << 32 | uint32_t(sets[0]));
    if (is_new) entry->second = unite_two(largest, sets[0]);
    return entry->second;
  }

  // Frees the sets that are not `live`. The others keep their numbers.
  void keep(const std::vector<bool>& live) {
    std::vector<int32_t> kept;
    unused_.clear();
    unions_.clear();
    for (size_t set = kEmptySets; set < spans_.size(); ++set) {
      Range old = (*this)[set];
      spans_[set] = live[set] ? Span{kept.size(), old.size()} : Span{};
      if (live[set]) {
        kept.insert(kept.end(), old.begin(), old.end());
      } else {
        unused_.push_back(set);
      }
    }
    members_ = std::move(kept);
  }

 private:
  struct Span {
    size_t start = 0, size = 0;
  };

  int32_t unite_two(int32_t larger, int32_t smaller) {
    Range a = (*this)[larger], b = (*this)[smaller];
    auto is_in_a = [&](int32_t i) { return std::binary_search(a.begin(), a.end(), i); };
    if (b.size() * 16 < a.size() && std::all_of(b.begin(), b.end(), is_in_a)) return larger;
    scratch_.clear();
    std::set_union(a.begin(), a.end(), b.begin(), b.end(), std::back_inserter(scratch_));
    return scratch_.size() == a.size() ? larger : add_scratch();
  }

  int32_t unite_many(int32_t largest, std::vector<int32_t>& others) {
    std::sort(others.begin(), others.end());
    others.erase(std::unique(others.begin(), others.end()), others.end());
    others.push_back(largest);
    scratch_.clear();
    for (int32_t set : others) {
      for (int32_t i : (*this)[set]) {
        if (!std::exchange(marked_[i], 1)) scratch_.push_back(i);
      }
    }
    for (int32_t i : scratch_) marked_[i] = 0;
    if (scratch_.size() == spans_[largest].size) return largest;
    std::sort(scratch_.begin(), scratch_.end());
    return add_scratch();
  }

  int32_t add_scratch() {
    check_room(members_.size() + scratch_.size());
    if (unused_.empty()) {
      unused_.push_back(spans_.size());
      spans_.emplace_back();
    }
    int32_t set = unused_.back();
    unused_.pop_back();
    spans_[set] = {members_.size(), scratch_.size()};
    members_.insert(members_.end(), scratch_.begin(), scratch_.end());
    return set;
  }

  size_t limit_;
  std::vector<int32_t> members_, unused_, scratch_;
  std::vector<Span> spans_;
  std::vector<char> marked_;
  std::unordered_map<uint64_t, int32_t> unions_;
};

constexpr const char* kCapsule = "tapeflow.IndexSets";

Pool& pool_in(PyObject* capsule) {
  void* pool = PyCapsule_GetPointer(capsule, kCapsule);
  check(pool != nullptr);
  return *static_cast<Pool*>(pool);
}

PyObject* new_sets(PyObject*, PyObject* args) {
  return guarded([&] {
    int count, limit;
    check(PyArg_ParseTuple(args, "ii", &count, &limit));
    if (count < 0 || count > limit) throw Failure{"ResourceExhaustedError", "too many indices"};
    auto destroy = [](PyObject* capsule) { delete &pool_in(capsule); };
    return Ref::steal(PyCapsule_New(new Pool(count, limit), kCapsule, destroy));
  });
}

// (pool, a table of sets, its rows, sources, targets, count). In each row, result t of `count` is
// the union of the sets in those columns `sources[i]` for which `targets[i]` is t.
PyObject* unite_sets(PyObject*, PyObject* args) {
  return guarded([&] {
    PyObject *capsule, *table, *from, *to;
    Py_ssize_t rows, count;
    check(PyArg_ParseTuple(args, "OOnOOn", &capsule, &table, &rows, &from, &to, &count));
    Pool& pool = pool_in(capsule);
    Indices sets(table), sources(from), targets(to);
    std::vector<int32_t> results, operands;
    if (rows <= 0) return to_bytes(results);
    size_t width = sets.size() / rows;
    sets.check_below(pool.names());
    sources.check_below(width);
    Groups groups(targets, sources, count);
    results.reserve(rows * count);
    for (Py_ssize_t row = 0; row < rows; ++row) {
      for (Py_ssize_t target = 0; target < count; ++target) {
        operands.clear();
        for (int32_t source : groups[target]) operands.push_back(sets[row * width + source]);
        results.push_back(pool.unite(operands));
      }
    }
    return to_bytes(results);
  });
}

// (pool, sets), to the size of each set and all their members, which ascend within a set.
PyObject* set_members(PyObject*, PyObject* args) {
  return guarded([&] {
    PyObject *capsule, *array;
    check(PyArg_ParseTuple(args, "OO", &capsule, &array));
    Pool& pool = pool_in(capsule);
    Indices sets(array);
    sets.check_below(pool.names());
    std::vector<int32_t> sizes, members;
    for (int32_t set : sets) sizes.push_back(pool[set].size());
    size_t total = std::accumulate(sizes.begin(), sizes.end(), size_t{0});
    pool.check_room(total);
    members.reserve(total);
    for (int32_t set : sets) members.insert(members.end(), pool[set].begin(), pool[set].end());
    return to_tuple({to_bytes(sizes), to_bytes(members)});
  });
}

// (pool, a list of arrays of sets). Frees all other sets.
PyObject* keep_sets(PyObject*, PyObject* args) {
  return guarded([&] {
    PyObject *capsule, *arrays;
    check(PyArg_ParseTuple(args, "OO", &capsule, &arrays));
    Pool& pool = pool_in(capsule);
    std::vector<bool> live(pool.names());
    for (const Ref& array : to_refs(arrays)) {
      Indices sets(array.get());
      sets.check_below(pool.names());
      for (int32_t set : sets) live[set] = true;
    }
    pool.keep(live);
    return none();
  });
}

PyObject* stored_members(PyObject*, PyObject* capsule) {
  return guarded([&] { return Ref::steal(PyLong_FromSize_t(pool_in(capsule).stored())); });
}

PyMethodDef functions[] = {{"new_sets", new_sets, METH_VARARGS, nullptr},
                           {"unite_sets", unite_sets, METH_VARARGS, nullptr},
                           {"set_members", set_members, METH_VARARGS, nullptr},
                           {"keep_sets", keep_sets, METH_VARARGS, nullptr},
                           {"stored_members", stored_members, METH_O, nullptr},
                           {}};

Extension extension([](PyObject* module) { check(PyModule_AddFunctions(module, functions) == 0); });

}  // namespace
}  // namespace tapeflow
