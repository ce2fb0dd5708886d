// Arrays of indices from Python, and their grouping by a key in linear time.
#pragma once

#include <algorithm>
#include <numeric>

#include "python.h"

namespace tapeflow {

// The elements of a contiguous int32 array.
class Indices {
 public:
  explicit Indices(PyObject* array) {
    check(PyObject_GetBuffer(array, &view_, PyBUF_C_CONTIGUOUS) == 0);
    if (view_.itemsize == sizeof(int32_t)) return;
    PyBuffer_Release(&view_);
    raise(PyExc_TypeError, "expected an array of int32");
  }
  Indices(const Indices&) = delete;
  ~Indices() { PyBuffer_Release(&view_); }

  size_t size() const { return view_.len / sizeof(int32_t); }
  const int32_t* begin() const { return static_cast<const int32_t*>(view_.buf); }
  const int32_t* end() const { return begin() + size(); }
  int32_t operator[](size_t i) const { return begin()[i]; }

  void check_below(int64_t limit) const {
    if (limit < 0 || std::any_of(begin(), end(), [&](int32_t i) { return i < 0 || i >= limit; })) {
      raise(PyExc_IndexError, "an index is out of range");
    }
  }

 private:
  Py_buffer view_;
};

struct Range {
  const int32_t *first, *last;
  const int32_t* begin() const { return first; }
  const int32_t* end() const { return last; }
  size_t size() const { return last - first; }
};

// For each key in [0, count), the values that it is paired with, in their order.
class Groups {
 public:
  Groups(const Indices& keys, const Indices& values, int64_t count) : values_(values.size()) {
    if (keys.size() != values.size()) raise(PyExc_ValueError, "each key needs one value");
    keys.check_below(count);
    starts_.resize(count + 2);
    for (int32_t key : keys) ++starts_[key + size_t{2}];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for (size_t i = 0; i < keys.size(); ++i) values_[starts_[keys[i] + size_t{1}]++] = values[i];
  }

  size_t size() const { return starts_.size() - 2; }
  Range operator[](size_t key) const {
    return {values_.data() + starts_[key], values_.data() + starts_[key + 1]};
  }

 private:
  std::vector<size_t> starts_;
  std::vector<int32_t> values_;
};

inline Ref to_bytes(const std::vector<int32_t>& values) {
  return Ref::steal(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(values.data()),
                                              values.size() * sizeof(int32_t)));
}

}  // namespace tapeflow
