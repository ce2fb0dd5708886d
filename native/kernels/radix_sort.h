// A stable sort of unsigned keys by their digits, in which few branches depend on data.
#pragma once

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>
#include <vector>

#include "executor/pool.h"

namespace tapeflow {

constexpr int64_t kShort = 24;        // Up to here, comparing all pairs beats counting digits.
constexpr int64_t kCached = 1 << 15;  // Longer runs are first dealt into runs that fit the cache.
constexpr int kDigitBits = 11, kDigits = 1 << kDigitBits;
constexpr int kSpareBits = 9;  // Floats crowd into few exponents, so their leading bits say little.
constexpr int64_t kMostTasks = 64;

template <class Key>
struct Item {
  Key key;
  uint32_t position;
};

inline int bit_length(uint64_t x) { return x ? 64 - __builtin_clzll(x) : 0; }

// Calls visit(part, begin, end) on each of `parts` even shares of `size`, on all threads.
template <class Visit>
void in_parts(int64_t size, int64_t parts, const Visit& visit) {
  parallel_for(parts, true, [&](int64_t i) { visit(i, size * i / parts, size * (i + 1) / parts); });
}

inline int64_t parts_of(int64_t size) {
  return std::clamp<int64_t>(2 * size / kCached, 1, kMostTasks);
}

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
__attribute__((noinline)) void sort_items(Item<Key>* items, Item<Key>* spare, int64_t size);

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

// Sorts by the leading digits, the lowest first. It takes enough of them to leave few ties.
template <class Key>
void sort_cached(Item<Key>* items, Item<Key>* spare, int64_t size, const Span<Key> span) {
  int widest = std::min(kDigitBits, bit_length(size));
  int wanted = std::min(span.bits, bit_length(size) + kSpareBits);
  int passes = (wanted + widest - 1) / widest, width = (wanted + passes - 1) / passes;
  const int first_shift = std::max(0, span.bits - passes * width);
  const Key mask = (Key(1) << width) - 1;
  Item<Key>*from = items, *to = spare;
  for (int shift = first_shift; shift < span.bits; shift += width, std::swap(from, to)) {
    int64_t places[kDigits];
    std::fill_n(places, mask + 1, 0);
    for (int64_t i = 0; i < size; ++i) ++places[span.above(shift, from[i]) & mask];
    std::exclusive_scan(places, places + mask + 1, places, int64_t(0));
    for (int64_t i = 0; i < size; ++i) {
      Item<Key> item = from[i];
      to[places[span.above(shift, item) & mask]++] = item;
    }
  }
  if (from != items) std::copy_n(from, size, items);
  if (first_shift) break_ties(items, spare, size, span, first_shift);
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

}  // namespace tapeflow
