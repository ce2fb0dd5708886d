// Stable sorting of rows, which gives positions. Each element becomes an unsigned key that has the
// wanted order, and keys are sorted by their digits, so that no branch depends on a comparison.
#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>

#include "executor/pool.h"
#include "executor/program.h"

namespace tapeflow {
namespace {

constexpr int64_t kShort = 40;        // Up to here, comparing all pairs beats counting digits.
constexpr int64_t kCached = 1 << 16;  // Longer runs are first dealt into runs that fit the cache.
constexpr int kDigitBits = 11, kDigits = 1 << kDigitBits;
constexpr int64_t kTaskElements = 1 << 12, kMostTasks = 64;

template <class Key>
struct Item {
  Key key;
  uint32_t position;
};

int bit_length(uint64_t x) { return x ? 64 - __builtin_clzll(x) : 0; }

// Calls visit(part, begin, end) on each of `parts` even shares of `size`, on all threads.
template <class Visit>
void in_parts(int64_t size, int64_t parts, const Visit& visit) {
  parallel_for(parts, true, [&](int64_t i) { visit(i, size * i / parts, size * (i + 1) / parts); });
}

int64_t parts_of(int64_t size) { return std::clamp<int64_t>(2 * size / kCached, 1, kMostTasks); }

// The keys of a run lie between `least` and `least + 2**bits`.
template <class Key>
struct Span {
  Key least = std::numeric_limits<Key>::max();
  int bits;

  Span(const Item<Key>* items, int64_t size) {
    Key most = 0;
    for (int64_t i = 0; i < size; ++i) {
      least = std::min(least, items[i].key), most = std::max(most, items[i].key);
    }
    bits = bit_length(most - least);
  }
  Key above(int shift, const Item<Key>& item) const { return (item.key - least) >> shift; }
};

// Sorts by key, and keeps ties in order. `spare` has as much room as `items`.
template <class Key>
void sort_items(Item<Key>* items, Item<Key>* spare, int64_t size);

// An item's place is the number of those that go before it.
template <class Key>
void sort_short(Item<Key>* items, Item<Key>* spare, int size) {
  Key keys[kShort];
  for (int i = 0; i < size; ++i) spare[i] = items[i], keys[i] = items[i].key;
  uint8_t ties[kShort] = {};
  for (int i = 0; i < size; ++i) {
    int smaller = 0;
    for (int j = 0; j < size; ++j) smaller += keys[j] < keys[i];
    items[smaller + ties[smaller]++] = spare[i];
  }
}

// Sorts each run of items whose keys agree above `shift`.
template <class Key>
void break_ties(Item<Key>* items, Item<Key>* spare, int64_t size, Span<Key> span, int shift) {
  for (int64_t begin = 0, end; begin < size; begin = end) {
    Key prefix = span.above(shift, items[begin]);
    for (end = begin + 1; end < size && span.above(shift, items[end]) == prefix;) ++end;
    if (end - begin > 1) sort_items(items + begin, spare + begin, end - begin);
  }
}

// Sorts by the two leading digits, the lower one first. That leaves few ties in most data.
template <class Key>
void sort_cached(Item<Key>* items, Item<Key>* spare, int64_t size, Span<Key> span) {
  int width = std::min({kDigitBits, bit_length(size) + 1, (span.bits + 1) / 2});
  int shift = std::max(0, span.bits - 2 * width), digits = 1 << width;
  uint32_t low[kDigits], high[kDigits];
  std::fill_n(low, digits, 0), std::fill_n(high, digits, 0);
  for (int64_t i = 0; i < size; ++i) {
    Key prefix = span.above(shift, items[i]);
    ++low[prefix & (digits - 1)], ++high[prefix >> width];
  }
  std::exclusive_scan(low, low + digits, low, 0u);
  std::exclusive_scan(high, high + digits, high, 0u);
  for (int64_t i = 0; i < size; ++i) {
    Item<Key> item = items[i];
    spare[low[span.above(shift, item) & (digits - 1)]++] = item;
  }
  for (int64_t i = 0; i < size; ++i) {
    Item<Key> item = spare[i];
    items[high[span.above(shift + width, item)]++] = item;
  }
  if (shift) break_ties(items, spare, size, span, shift);
}

// Deals the items out by their leading digit, and sorts each pile. Both steps use all threads.
template <class Key>
void sort_long(Item<Key>* items, Item<Key>* spare, int64_t size, Span<Key> span) {
  constexpr int kBits = 10, kPiles = 1 << kBits;
  int shift = std::max(0, span.bits - kBits);
  int64_t parts = parts_of(size);
  std::vector<uint32_t> places(parts * kPiles), starts(kPiles + 1);
  in_parts(size, parts, [&](int64_t part, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) ++places[part * kPiles + span.above(shift, items[i])];
  });
  for (uint32_t pile = 0, total = 0; pile < kPiles; starts[++pile] = total) {
    for (int64_t part = 0; part < parts; ++part) {
      total += std::exchange(places[part * kPiles + pile], total);
    }
  }
  in_parts(size, parts, [&](int64_t part, int64_t begin, int64_t end) {
    uint32_t* next = &places[part * kPiles];
    for (int64_t i = begin; i < end; ++i) spare[next[span.above(shift, items[i])]++] = items[i];
  });
  parallel_for(kPiles, true, [&](int64_t pile) {
    int64_t start = starts[pile], count = starts[pile + 1] - start;
    sort_items(spare + start, items + start, count);
    std::copy_n(spare + start, count, items + start);
  });
}

template <class Key>
void sort_items(Item<Key>* items, Item<Key>* spare, int64_t size) {
  if (size <= kShort) return sort_short(items, spare, size);
  auto by_key = [](const Item<Key>& a, const Item<Key>& b) { return a.key < b.key; };
  if (std::is_sorted(items, items + size, by_key)) return;
  Span<Key> span(items, size);
  size <= kCached ? sort_cached(items, spare, size, span) : sort_long(items, spare, size, span);
}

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

// ("argsort8" to "argsort64", place, result slot, rows, length, count, kind, infinity, descending):
// the positions of the first `count` elements of each sorted row. `length` is below 2**32.
template <class Bits>
class Argsort : public SelfContained {
  using Key = std::conditional_t<sizeof(Bits) == 8, uint64_t, uint32_t>;

 public:
  explicit Argsort(PyObject* args) {
    long long slot, offset;
    check(PyArg_ParseTuple(args, "(LL)LLLLCKp", &slot, &offset, &result_, &rows_, &length_, &count_,
                           &encoding_.kind, &encoding_.infinity, &encoding_.descending));
    source_ = {slot, offset};
  }

  void run(Buffer* slots) const override {
    slots[result_] = allocate(rows_ * count_ * sizeof(int64_t));
    if (rows_ * count_ == 0) return;
    auto* from = reinterpret_cast<const Bits*>(source_.in(slots));
    auto* to = reinterpret_cast<int64_t*>(slots[result_].data());
    bool shares_rows = length_ > kCached && rows_ < 2 * thread_count();
    int64_t tasks = std::min<int64_t>({rows_ * length_ / kTaskElements, rows_, kMostTasks});
    in_parts(rows_, shares_rows || !tasks ? 1 : tasks, [&](int64_t, int64_t begin, int64_t end) {
      Buffer room = allocate(2 * length_ * sizeof(Item<Key>));
      auto* items = reinterpret_cast<Item<Key>*>(room.data());
      for (int64_t row = begin; row < end; ++row) {
        sort_row(from + row * length_, to + row * count_, items, items + length_);
      }
    });
  }

 private:
  void sort_row(const Bits* from, int64_t* to, Item<Key>* items, Item<Key>* spare) const {
    int64_t parts = parts_of(length_), found[kMostTasks], size = 0;
    in_parts(length_, parts, [&](int64_t part, int64_t begin, int64_t end) {
      Key* keys = reinterpret_cast<Key*>(spare) + begin;
      encoding_.apply(from + begin, keys, end - begin);
      found[part] = candidates(keys, begin, end - begin, items + begin);
    });
    for (int64_t part = 0; part < parts; size += found[part++]) {
      Item<Key>* first = items + length_ * part / parts;
      if (first != items + size) std::copy_n(first, found[part], items + size);
    }
    sort_items(items, spare, size);
    in_parts(count_, parts_of(count_), [&](int64_t, int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) to[i] = items[i].position;
    });
  }

  // Makes items of the keys that may be among the first `count_`, and returns their number.
  int64_t candidates(const Key* keys, int64_t start, int64_t size, Item<Key>* items) const {
    Key bound = bound_on_first(keys, size, count_, items);
    int64_t found = 0;
    for (int64_t i = 0; i < size; ++i) {
      items[found] = {keys[i], uint32_t(start + i)};
      found += keys[i] <= bound;
    }
    return found;
  }

  Place source_;
  long long result_, rows_, length_, count_;
  Encoding encoding_;
};

InstructionKind<Argsort<uint8_t>> argsort8("argsort8");
InstructionKind<Argsort<uint16_t>> argsort16("argsort16");
InstructionKind<Argsort<uint32_t>> argsort32("argsort32");
InstructionKind<Argsort<uint64_t>> argsort64("argsort64");

}  // namespace
}  // namespace tapeflow
