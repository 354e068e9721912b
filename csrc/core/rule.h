// Judge: the rule for one pair of values, `a` against the reference `b`. See docs/reference.md.
// Every step must round on its own, so all users of this file compile without fused multiply-add.
#pragma once

#include "core/load.h"

namespace torchclose {

struct Tolerance {
  double rtol, atol;
  bool equal_nan, symmetric;
};

// The type in which the error and the bound of a `Value` are computed.
template <class Value>
using Real = std::conditional_t<std::is_same_v<Value, float>, float, double>;

template <class T>
struct Gap {
  T error;       // |a - b|
  T scale;       // what rtol multiplies
  T excess = 0;  // the exact error less `error`; only integers far apart have one
};

// The smallest sum of squares in which no term can have lost anything to underflow.
inline constexpr double kMinExactSquare = 0x1p-900;

// Not hypot, whose last bit differs from one math library to the next.
TORCHCLOSE_INLINE double modulus(double x, double y) {
  const double square = x * x + y * y;
  if (square >= kMinExactSquare && square < kInfinity<double>) {
    return std::sqrt(square);
  }
  const bool tiny = square < 1;
  x *= tiny ? 0x1p600 : 0x1p-600;
  y *= tiny ? 0x1p600 : 0x1p-600;
  return std::sqrt(x * x + y * y) * (tiny ? 0x1p-600 : 0x1p600);
}

template <class Value>
TORCHCLOSE_INLINE Real<Value> magnitude(Value x) {
  if constexpr (kIsComplex<Value>) {
    return modulus(x.real, x.imag);
  } else if constexpr (std::is_same_v<Value, Integer>) {
    return std::fabs(x.high + x.low);
  } else {
    return std::fabs(x);
  }
}

template <class Value>
TORCHCLOSE_INLINE Gap<Real<Value>> measure(Value a, Value b, bool symmetric) {
  const Real<Value> scale = symmetric ? larger(magnitude(a), magnitude(b)) : magnitude(b);
  if constexpr (kIsComplex<Value>) {
    return {modulus(a.real - b.real, a.imag - b.imag), scale};
  } else if constexpr (std::is_same_v<Value, Integer>) {
    const double high = a.high - b.high;
    const double low = a.low - b.low;
    const double rounded = high + low;
    const double lost = low - (rounded - high);
    return {std::fabs(rounded), scale, rounded < 0 ? -lost : lost};
  } else {
    return {std::fabs(a - b), scale};
  }
}

template <class T>
TORCHCLOSE_INLINE T bound(T scale, Tolerance tolerance) {
  const T atol = static_cast<T>(tolerance.atol);
  const T relative = static_cast<T>(tolerance.rtol) * scale;
  return tolerance.symmetric ? larger(relative, atol) : atol + relative;
}

template <class T>
TORCHCLOSE_INLINE bool within(Gap<T> gap, T limit) {
  return gap.excess > 0 ? gap.error < limit : gap.error <= limit;
}

// True when `within` decides the pair: both values are finite and nothing has overflowed.
template <class T>
TORCHCLOSE_INLINE bool is_ordinary(Gap<T> gap, T limit) {
  return (gap.error < kInfinity<T>)&(limit < kInfinity<T>);
}

template <class Value>
TORCHCLOSE_INLINE bool is_finite(Value x) {
  if constexpr (kIsComplex<Value>) {
    return is_finite(x.real) && is_finite(x.imag);
  } else {
    return magnitude(x) < kInfinity<Real<Value>>;
  }
}

template <class Value>
TORCHCLOSE_INLINE bool is_equal(Value a, Value b) {
  if constexpr (kIsComplex<Value>) {
    return a.real == b.real && a.imag == b.imag;
  } else if constexpr (std::is_same_v<Value, Integer>) {
    return a.high - b.high == b.low - a.low;
  } else {
    return a == b;
  }
}

// The verdict when either value is NaN or infinite. Only a NaN differs from itself.
template <class Value>
TORCHCLOSE_INLINE bool is_nonfinite_close(Value a, Value b, bool equal_nan) {
  return is_equal(a, b) || (equal_nan && !is_equal(a, a) && !is_equal(b, b));
}

// A finite pair's gap and bound in double, in units of 2^exponent.
struct Rescaled {
  Gap<double> gap;
  double limit;
  int exponent;
};

template <class Value>
TORCHCLOSE_INLINE Value quarter(Value x) {
  if constexpr (kIsComplex<Value>) {
    return {x.real / 4, x.imag / 4};
  } else {
    return x / 4;
  }
}

// For the finite pairs that are not ordinary. The error comes back finite; the bound is infinite
// only if it truly exceeds the error.
template <class Value>
TORCHCLOSE_RARE Rescaled rescale(Value a, Value b, Tolerance tolerance) {
  using Wide = std::conditional_t<std::is_same_v<Value, float>, double, Value>;
  Gap<double> gap = measure<Wide>(a, b, tolerance.symmetric);
  int exponent = 0;
  if constexpr (std::is_same_v<Value, float>) {
    // Under an rtol that float cannot hold, atol still passes all that it does under any other.
    const auto atol = static_cast<float>(tolerance.atol);
    if (static_cast<float>(tolerance.rtol) == kInfinity<float> && atol < kInfinity<float>) {
      tolerance.atol = atol;
    }
  }
  if constexpr (!std::is_same_v<Value, Integer>) {
    if (!is_ordinary(gap, gap.scale)) {
      const double scale = gap.scale;
      gap = measure(quarter<Wide>(a), quarter<Wide>(b), tolerance.symmetric);
      gap.scale =
          gap.scale == 0 ? scale : gap.scale;  // an infinite rtol must still see a subnormal
      tolerance.atol /= 4;
      exponent = 2;
    }
  }
  // An infinite rtol times 0 is 0.
  return {gap, gap.scale == 0 ? tolerance.atol : bound(gap.scale, tolerance), exponent};
}

template <class Value>
TORCHCLOSE_INLINE bool is_close(Value a, Value b, Tolerance tolerance) {
  const auto gap = measure(a, b, tolerance.symmetric);
  const auto limit = bound(gap.scale, tolerance);
  if (is_ordinary(gap, limit)) {
    return within(gap, limit);
  }
  if (!is_finite(a) || !is_finite(b)) {
    return is_nonfinite_close(a, b, tolerance.equal_nan);
  }
  const Rescaled wide = rescale(a, b, tolerance);
  return within(wide.gap, wide.limit);
}

// An entry of a tensor atol that is negative or NaN passes nothing, not even equal values.
TORCHCLOSE_INLINE bool is_valid_atol(double atol) { return atol >= 0; }

// Adding 0 turns -0 into 0, which would otherwise make the ratios to a bound negative.
TORCHCLOSE_INLINE Tolerance with_atol(Tolerance tolerance, double atol) {
  tolerance.atol = atol + 0.0;
  return tolerance;
}

// The rule for a pair with an atol of its own: the exact value of its entry in a tensor atol.
template <class Value>
TORCHCLOSE_INLINE bool is_close(Value a, Value b, Tolerance tolerance, double atol) {
  return is_valid_atol(atol) && is_close(a, b, with_atol(tolerance, atol));
}

}  // namespace torchclose
