// The arithmetic of a forward Fourier transform whose length has only small prime factors.
// V is a vector with a lane for each of several signals, so no step moves data between lanes.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace tapeflow {

constexpr int kLargestRadix = 61;

template <class V>
struct Complex {
  V re, im;

  Complex operator+(const Complex& z) const { return {re + z.re, im + z.im}; }
  Complex operator-(const Complex& z) const { return {re - z.re, im - z.im}; }
  template <class T>
  Complex operator*(const Complex<T>& z) const {
    return {re * z.re - im * z.im, re * z.im + im * z.re};
  }
  template <class T>
  Complex scaled(T factor) const {
    return {re * factor, im * factor};
  }
  Complex conjugate() const { return {re, -im}; }
  Complex turned() const { return {im, -re}; }  // Times -i.
};

// The radix of each pass, or none at all if `length` has a prime factor that is too large.
inline std::vector<int> radices_of(int64_t length) {
  std::vector<int> radices;
  for (; length % 8 == 0 && length % 32 != 16; length /= 8) radices.push_back(8);
  for (; length % 4 == 0; length /= 4) radices.push_back(4);
  for (int radix = 2; radix <= kLargestRadix; ++radix) {
    for (; length % radix == 0; length /= radix) radices.push_back(radix);
  }
  return length == 1 ? radices : std::vector<int>();
}

template <class V>
void butterfly4(Complex<V>& a, Complex<V>& b, Complex<V>& c, Complex<V>& d) {
  Complex<V> even = a + c, odd = b + d, across = a - c, turned = (b - d).turned();
  a = even + odd, b = across + turned, c = even - odd, d = across - turned;
}

template <class T, class V>
void butterfly8(Complex<V>* z) {
  constexpr T kRootHalf = 0.70710678118654752440;
  butterfly4(z[0], z[2], z[4], z[6]);
  butterfly4(z[1], z[3], z[5], z[7]);
  Complex<V> even[] = {z[0], z[2], z[4], z[6]};
  Complex<V> odd[] = {z[1], (z[3].turned() + z[3]).scaled(kRootHalf), z[5].turned(),
                      (z[7].turned() - z[7]).scaled(kRootHalf)};
#pragma GCC unroll 4
  for (int k = 0; k < 4; ++k) z[k] = even[k] + odd[k], z[k + 4] = even[k] - odd[k];
}

// Frequencies k and radix - k share their products. roots[j * step] is the jth root of unity.
template <int kRoom, class T, class V>
void odd_butterfly(Complex<V>* z, int radix, const Complex<T>* roots, int64_t step) {
  Complex<V> first = z[0], sums[kRoom / 2 + 1], differences[kRoom / 2 + 1];
  for (int j = 1; 2 * j < radix; ++j) {
    sums[j] = z[j] + z[radix - j], differences[j] = z[j] - z[radix - j];
    z[0] = z[0] + sums[j];
  }
  for (int k = 1; 2 * k < radix; ++k) {
    Complex<V> cosines = first, sines{};
    for (int j = 1, power = k; 2 * j < radix; ++j, power += power + k < radix ? k : k - radix) {
      cosines = cosines + sums[j].scaled(roots[power * step].re);
      sines = sines + differences[j].scaled(roots[power * step].im);
    }
    z[k] = cosines - sines.turned(), z[radix - k] = cosines + sines.turned();
  }
}

// One pass of Stockham's algorithm, which splits each of `done` interleaved transforms into `radix`
// shorter ones, and leaves the last in order. kRoom is the radix, or else kLargestRadix.
template <int kRoom, class T, class V>
void pass(const Complex<V>* __restrict from, Complex<V>* __restrict to, int64_t length, int radix,
          int64_t done, const Complex<T>* __restrict roots) {
  if constexpr (kRoom != kLargestRadix) radix = kRoom;
  int64_t apart = length / radix;
  for (int64_t start = 0; start < apart; start += done) {
    for (int64_t i = 0; i < done; ++i) {
      Complex<V> z[kRoom];
      for (int k = 0; k < radix; ++k) {
        z[k].re = from[start + i + k * apart].re, z[k].im = from[start + i + k * apart].im;
      }
      if constexpr (kRoom == 8) {
        butterfly8<T>(z);
      } else if constexpr (kRoom == 4) {
        butterfly4(z[0], z[1], z[2], z[3]);
      } else if constexpr (kRoom == 2) {
        Complex<V> sum = z[0] + z[1];
        z[1] = z[0] - z[1], z[0] = sum;
      } else {
        odd_butterfly<kRoom>(z, radix, roots, apart);
      }
      if (start) {
        for (int k = 1; k < radix; ++k) z[k] = z[k] * roots[start * k];
      }
      Complex<V>* out = to + start * radix + i;
      for (int k = 0; k < radix; ++k) out[k * done].re = z[k].re, out[k * done].im = z[k].im;
    }
  }
}

// Transforms `data`. The two buffers may trade places.
template <class T, class V>
void run_passes(Complex<V>*& data, Complex<V>*& spare, int64_t length,
                const std::vector<int>& radices, const Complex<T>* roots) {
  int64_t done = 1;
  for (int radix : radices) {
    switch (radix) {
      case 2:
        pass<2>(data, spare, length, radix, done, roots);
        break;
      case 3:
        pass<3>(data, spare, length, radix, done, roots);
        break;
      case 4:
        pass<4>(data, spare, length, radix, done, roots);
        break;
      case 5:
        pass<5>(data, spare, length, radix, done, roots);
        break;
      case 8:
        pass<8>(data, spare, length, radix, done, roots);
        break;
      default:
        pass<kLargestRadix>(data, spare, length, radix, done, roots);
    }
    std::swap(data, spare);
    done *= radix;
  }
}

}  // namespace tapeflow
