// Distances in representable values of the coarser of two dtypes.
#pragma once

#include <algorithm>

#include "core/rule.h"

namespace torchclose {

// The values of a floating-point format, as seen from the arithmetic type. The lattice has no upper
// end, so a value of the finer dtype is never rounded to infinity.
struct Lattice {
  int shift;  // mantissa bits that the format lacks
  double min_normal;
  // Adding it to a subnormal of the format leaves that value's ordinal in the low bits.
  double subnormal_rounder;
  // Both operands lie on the lattice already, and share the arithmetic type's exponent range.
  bool is_plain;
  bool holds_an_operand;  // every value of the coarser dtype lies on the lattice
};

struct Precision {
  int mantissa_bits, min_exponent;
};

inline Precision precision_of(DType dtype) {
  switch (dtype) {
    case DType::Float8_e8m0fnu:
      return {0, -126};
    case DType::Float8_e5m2:
      return {2, -14};
    case DType::Float8_e5m2fnuz:
      return {2, -15};
    case DType::Float8_e4m3fn:
      return {3, -6};
    case DType::Float8_e4m3fnuz:
      return {3, -7};
    case DType::BFloat16:
      return {7, -126};
    case DType::Half:
    case DType::ComplexHalf:
      return {10, -14};
    case DType::Float:
    case DType::ComplexFloat:
      return {23, -126};
    default:  // integers too, so that the other dtype is the coarser
      return {52, -1022};
  }
}

inline Lattice coarser_lattice(DType a, DType b) {
  const Precision own = precision_of(is_arithmetic_of<float>(a, b) ? DType::Float : DType::Double);
  const Precision coarser = std::min(precision_of(a), precision_of(b), [](auto x, auto y) {
    return x.mantissa_bits != y.mantissa_bits ? x.mantissa_bits < y.mantissa_bits
                                              : x.min_exponent > y.min_exponent;
  });
  const int shift = own.mantissa_bits - coarser.mantissa_bits;
  // The least value of float8_e8m0fnu lies between two points of its lattice.
  const bool holds_an_operand = a != DType::Float8_e8m0fnu && b != DType::Float8_e8m0fnu;
  const bool on_lattice = shift == 0 || (a == b && holds_an_operand);
  return {shift, std::ldexp(1.0, coarser.min_exponent),
          std::ldexp(1.0, coarser.min_exponent + shift),
          on_lattice && coarser.min_exponent == own.min_exponent, holds_an_operand};
}

// How many steps from zero lies the lattice value nearest to `size`, ties to even.
template <class T>
TORCHCLOSE_INLINE Bits<T> ordinal(T size, const Lattice& lattice) {
  if (lattice.is_plain) {
    return to_bits(size) >> lattice.shift;
  }
  const T min_normal = static_cast<T>(lattice.min_normal);
  const T rounder = static_cast<T>(lattice.subnormal_rounder);
  const Bits<T> below = to_bits(smaller(size, min_normal) + rounder) - to_bits(rounder);
  const Bits<T> above = to_bits(larger(size, min_normal)) - to_bits(min_normal);
  const Bits<T> almost_half = (Bits<T>{1} << (lattice.shift - 1)) - 1;
  const Bits<T> odd = (below + (above >> lattice.shift)) & 1;
  return below + ((above + almost_half + odd) >> lattice.shift);
}

template <class T>
TORCHCLOSE_INLINE Bits<T> ulp_distance(T a, T b, const Lattice& lattice) {
  const Bits<T> x = ordinal<T>(std::fabs(a), lattice);
  const Bits<T> y = ordinal<T>(std::fabs(b), lattice);
  return (a < 0) != (b < 0) ? x + y : larger(x, y) - smaller(x, y);
}

}  // namespace torchclose
