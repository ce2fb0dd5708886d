// Stable sorting of rows, which gives positions. Each element becomes an unsigned key that has the
// wanted order. Short rows go through a network, one in each lane, and long ones a radix sort.
#include "executor/program.h"
#include "kernels/radix_sort.h"
#include "kernels/sorting_network.h"
#include "kernels/vectors.h"

namespace tapeflow {
namespace {

constexpr int64_t kTaskElements = 1 << 12;

// A key that at least `count` of `keys` do not exceed, and seldom many more. It deals the keys into
// groups, and takes the least of each: `count` of those are certain to be distinct elements.
template <class Key>
Key bound_on_first(const Key* keys, int64_t size, int64_t count, Item<Key>* room) {
  int64_t groups = std::max<int64_t>(16, 2 * count);
  if (2 * groups > size) return std::numeric_limits<Key>::max();
  Key* least = reinterpret_cast<Key*>(room + groups);
  std::copy_n(keys, groups, least);
  for (int64_t start = groups; start < size; start += groups) {
    int64_t width = std::min(groups, size - start);
    for (int64_t i = 0; i < width; ++i) least[i] = std::min(least[i], keys[start + i]);
  }
  for (int64_t i = 0; i < groups; ++i) room[i] = {least[i], 0};
  sort_items(room, room + groups, groups);
  return room[count - 1].key;
}

// How the bits of an element become a key.
struct Encoding {
  int kind;                     // As NumPy names it: 'f', 'i', or else unsigned.
  unsigned long long infinity;  // Its bits, for floats.
  int descending;

  // Both zeros get one key, and every NaN the largest.
  template <class Bits, class Key>
  void apply(const Bits* from, Key* keys, int64_t size) const {
    constexpr Bits kSign = Bits(1) << (8 * sizeof(Bits) - 1);
    Key flip = descending ? ~Key(0) : 0;
    if (kind != 'f') {
      flip ^= kind == 'i' ? kSign : 0;
      for (int64_t i = 0; i < size; ++i) keys[i] = from[i] ^ flip;
      return;
    }
    Key largest = infinity;
    for (int64_t i = 0; i < size; ++i) {
      Key magnitude = from[i] & (kSign - 1), negative = -Key(from[i] >> (8 * sizeof(Bits) - 1));
      Key key = kSign + ((magnitude ^ negative) - negative);
      keys[i] = (magnitude > largest ? kSign + largest + 1 : key) ^ flip;
    }
  }
};

template <class Bits>
using KeyOf = std::conditional_t<sizeof(Bits) == 8, uint64_t, uint32_t>;

// Makes items of those elements in a part of a row that may be among the first `count`.
template <class Bits, class Key = KeyOf<Bits>>
struct Candidates {
  Encoding encoding;
  const Bits* row;
  int64_t length, count, parts;
  Key* keys;
  Item<Key>* items;
  int64_t* found;  // How many there are, for each part.

  template <class V>
  void run(int64_t part) const {
    constexpr int64_t kBlock = 16;  // Most blocks have no candidate, which a vector finds at once.
    int64_t begin = length * part / parts, end = length * (part + 1) / parts, next = begin;
    encoding.apply(row + begin, keys + begin, end - begin);
    Key bound = bound_on_first(keys + begin, end - begin, count, items + begin);
    for (int64_t block = begin; block < end; block += kBlock) {
      if (block + kBlock <= end && !any_within(keys + block, kBlock, bound)) continue;
      for (int64_t i = block, last = std::min(end, block + kBlock); i < last; ++i) {
        Key key = keys[i];
        items[next] = {key, uint32_t(i)};
        next += key <= bound;
      }
    }
    found[part] = next - begin;
  }

  static bool any_within(const Key* keys, int64_t size, Key bound) {
    Key any = 0;
#pragma GCC unroll 1
    for (int64_t i = 0; i < size; ++i) any |= keys[i] <= bound;
    return any;
  }
};

// Sorts a vector of rows. The leading bits of a key and its position fill the fraction of a double,
// so no two are equal, and every processor has the instructions to order them.
template <class Bits, class Key = KeyOf<Bits>>
struct RowsInLanes {
  static constexpr int kPositionBits = 14, kKeyBits = 52 - kPositionBits;
  static constexpr uint64_t kOne = uint64_t(1023) << 52, kTwo = uint64_t(1024) << 52;

  Encoding encoding;
  const Bits* from;
  int64_t* to;
  int64_t rows, length, count;
  char* room;

  static int64_t padded(int64_t length) { return int64_t(1) << bit_length(length - 1); }
  static size_t room_bytes(int64_t length, int vector_bytes) {
    size_t lanes = vector_bytes / sizeof(double);
    return padded(length) * vector_bytes +
           (length * (2 * sizeof(Item<Key>) + lanes * sizeof(Key)) + 63) / 64 * 64;
  }

  template <class V>
  void run(int64_t group) const {
    constexpr int kRows = kLanes<V>;
    const int64_t n = length, first = group * kRows, used = std::min<int64_t>(kRows, rows - first);
    auto* words = reinterpret_cast<Word*>(room);
    auto* items = reinterpret_cast<Item<Key>*>(words + padded(n) * kRows);
    Key* keys = reinterpret_cast<Key*>(items + 2 * n);
    encoding.apply(from + first * n, keys, used * n);
    std::fill(words + (used < kRows ? 0 : n * kRows), words + padded(n) * kRows, kTwo);
    Fit fits[kRows];
    for (int64_t row = 0; row < used; ++row) fits[row] = fit_of(keys + row * n);
    in_blocks(n, used, [&](int64_t row, int64_t i) {
      uint64_t leading = (keys[row * n + i] - fits[row].least) >> fits[row].dropped;
      words[i * kRows + row] = kOne | leading << kPositionBits | i;
    });
    sort_lanes(reinterpret_cast<V*>(room), n);
    int64_t kept = count, *orders = to + first * kept;
    in_blocks(kept, used, [&](int64_t row, int64_t i) {
      orders[row * kept + i] = position(words[i * kRows + row]);
    });
    for (int64_t row = 0; row < used; ++row) {
      if (fits[row].dropped && is_out_of_order<kRows>(keys + row * n, words + row)) {
        sort_by_whole_keys(keys + row * n, items, orders + row * kept);
      }
    }
  }

 private:
  typedef uint64_t Word __attribute__((may_alias));

  // A key fits once `least` is taken from it, and so many of its bits are dropped.
  struct Fit {
    Key least = 0;
    int dropped = 0;
  };

  Fit fit_of(const Key* keys) const {
    if (8 * sizeof(Key) <= kKeyBits) return {};
    Key least = keys[0], most = least;
    for (int64_t i = 0; i < length; ++i)
      least = std::min(least, keys[i]), most = std::max(most, keys[i]);
    return {least, std::max(0, bit_length(most - least) - kKeyBits)};
  }

  // Calls visit(row, i) on each element, in an order that suits both rows and lanes.
  template <class Visit>
  static void in_blocks(int64_t size, int64_t rows, const Visit& visit) {
    constexpr int64_t kBlock = 128;
    for (int64_t start = 0; start < size; start += kBlock) {
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t i = start; i < std::min(size, start + kBlock); ++i) visit(row, i);
      }
    }
  }

  static int64_t position(uint64_t word) { return word % (1 << kPositionBits); }

  // Keys that differ only in the bits that did not fit may be.
  template <int kStep>
  bool is_out_of_order(const Key* keys, const Word* lane) const {
    for (int64_t i = 1; i < length; ++i) {
      if (keys[position(lane[i * kStep])] < keys[position(lane[(i - 1) * kStep])]) return true;
    }
    return false;
  }

  void sort_by_whole_keys(const Key* keys, Item<Key>* items, int64_t* order) const {
    for (int64_t i = 0; i < length; ++i) items[i] = {keys[i], uint32_t(i)};
    sort_items(items, items + length, length);
    for (int64_t i = 0; i < count; ++i) order[i] = items[i].position;
  }
};

// ("argsort8" to "argsort64", place, result slot, rows, length, count, kind, infinity, descending,
// vector bytes): the positions of the first `count` in each sorted row. `length` is below 2**32.
template <class Bits, class Key = KeyOf<Bits>>
class Argsort : public SelfContained {
 public:
  explicit Argsort(PyObject* args) {
    long long slot, offset;
    check(PyArg_ParseTuple(args, "(LL)LLLLCKpi", &slot, &offset, &result_, &rows_, &length_,
                           &count_, &encoding_.kind, &encoding_.infinity, &encoding_.descending,
                           &vector_bytes_));
    source_ = {slot, offset}, vector_bytes_ = usable_vector_bytes(vector_bytes_);
  }

  void run(Buffer* slots) const override {
    slots[result_] = allocate(rows_ * count_ * sizeof(int64_t));
    if (rows_ * count_ == 0) return;
    auto* from = reinterpret_cast<const Bits*>(source_.in(slots));
    auto* to = reinterpret_cast<int64_t*>(slots[result_].data());
    suits_network() ? sort_in_lanes(from, to) : sort_by_digits(from, to);
  }

 private:
  int64_t lanes() const { return vector_bytes_ / sizeof(double); }

  int64_t tasks_for(int64_t pieces) const {
    return std::clamp<int64_t>(rows_ * length_ / kTaskElements, 1, std::min(pieces, kMostTasks));
  }

  // A network's cost for each element grows with the length, and falls with the lanes in use.
  bool suits_network() const {
    int64_t used = std::min<int64_t>(lanes(), rows_);
    int64_t longest = used >= 8 ? 8192 : used >= 4 ? 1024 : 64;
    return length_ <= longest && length_ <= 16 * std::max<int64_t>(count_, used);
  }

  void sort_in_lanes(const Bits* from, int64_t* to) const {
    int64_t groups = (rows_ + lanes() - 1) / lanes();
    in_parts(groups, tasks_for(groups), [&](int64_t, int64_t begin, int64_t end) {
      Buffer room = allocate(RowsInLanes<Bits>::room_bytes(length_, vector_bytes_));
      RowsInLanes<Bits> job{encoding_, from, to, rows_, length_, count_, room.data()};
      for (int64_t group = begin; group < end; ++group) {
        with_vectors<double>(vector_bytes_, job, group);
      }
    });
  }

  void sort_by_digits(const Bits* from, int64_t* to) const {
    bool shares_rows = length_ > kCached && rows_ < 2 * thread_count();
    in_parts(rows_, shares_rows ? 1 : tasks_for(rows_), [&](int64_t, int64_t begin, int64_t end) {
      Buffer room = allocate(2 * length_ * sizeof(Item<Key>));
      auto* items = reinterpret_cast<Item<Key>*>(room.data());
      for (int64_t row = begin; row < end; ++row) {
        sort_row(from + row * length_, to + row * count_, items, items + length_);
      }
    });
  }

  void sort_row(const Bits* row, int64_t* to, Item<Key>* items, Item<Key>* spare) const {
    int64_t parts = parts_of(length_), found[kMostTasks], size = 0;
    Key* keys = reinterpret_cast<Key*>(spare);
    Candidates<Bits> job{encoding_, row, length_, count_, parts, keys, items, found};
    parallel_for(parts, true, [&](int64_t part) { with_vectors<Key>(vector_bytes_, job, part); });
    for (int64_t part = 0; part < parts; size += found[part++]) {
      Item<Key>* first = items + length_ * part / parts;
      if (first != items + size) std::copy_n(first, found[part], items + size);
    }
    sort_items(items, spare, size);
    in_parts(count_, parts_of(count_), [&](int64_t, int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) to[i] = items[i].position;
    });
  }

  Place source_;
  long long result_, rows_, length_, count_;
  Encoding encoding_;
  int vector_bytes_;
};

InstructionKind<Argsort<uint8_t>> argsort8("argsort8");
InstructionKind<Argsort<uint16_t>> argsort16("argsort16");
InstructionKind<Argsort<uint32_t>> argsort32("argsort32");
InstructionKind<Argsort<uint64_t>> argsort64("argsort64");

}  // namespace
}  // namespace tapeflow
