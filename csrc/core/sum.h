// A sum of products that neither overflows nor underflows, even for float64 factors.
#pragma once

#include "core/numeric.h"

namespace torchclose {

// Products of such factors can be summed in plain double, 2^63 of them if need be.
TORCHCLOSE_INLINE bool is_moderate(double x) {
  const double size = std::fabs(x);
  return size == 0 || (size > 0x1p-400 && size < 0x1p400);
}

// Stands for value * 2^exponent.
struct Sum {
  double value;
  int64_t exponent;
};

TORCHCLOSE_RARE Sum add_unaligned(Sum x, Sum y) {
  if (x.value == 0 || y.value == 0) {
    return x.value == 0 ? y : x;
  }
  const int64_t top = larger(x.exponent, y.exponent);
  return {std::ldexp(x.value, static_cast<int>(x.exponent - top)) +
              std::ldexp(y.value, static_cast<int>(y.exponent - top)),
          top};
}

TORCHCLOSE_INLINE Sum operator+(Sum x, Sum y) {
  return x.exponent == y.exponent ? Sum{x.value + y.value, x.exponent} : add_unaligned(x, y);
}

// Brings any finite factor into a range where the product of two is safe.
TORCHCLOSE_INLINE Sum moderated(double x) {
  if (is_moderate(x)) {
    return {x, 0};
  }
  return std::fabs(x) > 1 ? Sum{x * 0x1p-700, 700} : Sum{x * 0x1p700, -700};
}

// Adds x * y * 2^exponent. Float factors are always moderate, so they skip the checks: a sum
// that takes them must take nothing but them and other sums of them.
template <class T>
TORCHCLOSE_INLINE void add_product(Sum& sum, double x, double y, int exponent = 0) {
  if constexpr (std::is_same_v<T, float>) {
    sum.value += x * y;
  } else {
    const Sum left = moderated(x);
    const Sum right = moderated(y);
    sum = sum + Sum{left.value * right.value, left.exponent + right.exponent + exponent};
  }
}

// For a sum of squares, whose exponent is even.
TORCHCLOSE_INLINE Sum square_root(Sum x) { return {std::sqrt(x.value), x.exponent / 2}; }

TORCHCLOSE_INLINE double operator/(Sum x, Sum y) {
  return std::ldexp(x.value / y.value, static_cast<int>(x.exponent - y.exponent));
}

}  // namespace torchclose
