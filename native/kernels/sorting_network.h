// Batcher's bitonic network on vectors, which sorts each lane by itself with no branch on data.
// Every comparison puts the smaller element first, so padding at the end never moves.
#pragma once

#include <algorithm>
#include <cstdint>

namespace tapeflow {

template <class V>
void put_in_order(V& a, V& b) {
  V smaller = a < b ? a : b;
  b = b < a ? a : b, a = smaller;
}

// Takes runs of `span` through log2(kCount) rounds at once, with kCount elements in registers.
// A merge of two sorted halves starts `mirrored`: it compares them from the ends inwards.
template <int kCount, class V>
void merge_rounds(V* data, int64_t size, int64_t span, bool mirrored) {
  constexpr int kHalf = kCount / 2;
  int64_t step = span / kCount;
  for (V* run = data; run < data + size; run += span) {
    for (int64_t i = 0; i < step; ++i) {
      V *low = run + i, *high = run + span / 2 + (mirrored ? step - 1 - i : i), held[kCount];
      for (int k = 0; k < kHalf; ++k) held[k] = low[k * step], held[kHalf + k] = high[k * step];
      if (mirrored) {
        for (int k = 0; k < kHalf; ++k) put_in_order(held[k], held[kCount - 1 - k]);
      } else {
        for (int k = 0; k < kHalf; ++k) put_in_order(held[k], held[kHalf + k]);
      }
#pragma GCC unroll 4
      for (int gap = kHalf / 2; gap > 0; gap /= 2) {
#pragma GCC unroll 8
        for (int k = 0; k < kCount; ++k) {
          if (!(k & gap)) put_in_order(held[k], held[k + gap]);
        }
      }
      for (int k = 0; k < kHalf; ++k) low[k * step] = held[k], high[k * step] = held[kHalf + k];
    }
  }
}

// Merges runs of 2**level, from the round that compares within 2**from to that within 2**(to + 1).
template <class V>
void merge(V* data, int64_t size, int level, int from, int to) {
  for (int rounds; from > to; from -= rounds) {
    rounds = (from - to - 1) % 3 + 1;
    int64_t span = int64_t(1) << from;
    if (rounds == 1) merge_rounds<2>(data, size, span, from == level);
    if (rounds == 2) merge_rounds<4>(data, size, span, from == level);
    if (rounds == 3) merge_rounds<8>(data, size, span, from == level);
  }
}

// Sorts `size` vectors. Up to the next power of two, `data` holds padding that is larger than all.
template <class V>
void sort_lanes(V* data, int64_t size) {
  constexpr int kCachedLevel = 9;  // The rounds within such a block run while it is in the cache.
  constexpr int64_t kBlock = 1 << kCachedLevel;
  int levels = 0;
  while (int64_t(1) << levels < size) ++levels;
  for (int first = 1, last = std::min(levels, kCachedLevel); first <= levels; first = ++last) {
    merge(data, size, last, last, kCachedLevel);
    for (int64_t start = 0; start < size; start += kBlock) {
      for (int level = first; level <= last; ++level) {
        merge(data + start, std::min(kBlock, size - start), level, std::min(level, kCachedLevel),
              0);
      }
    }
  }
}

}  // namespace tapeflow
