// Load: from an element in memory to a value in one of the four arithmetic types
// (float, double, Integer, Complex).
#pragma once

#include "core/dtype.h"

namespace torchclose {

using Complex = ComplexOf<double>;

// A 64-bit integer of either sign, as a multiple of 2^32 plus the rest. Doubles hold both parts
// and their differences exactly, and unlike 128-bit integers they vectorize.
struct Integer {
  double high, low;
};

template <class T>
inline constexpr bool kIsComplex = false;
template <class T>
inline constexpr bool kIsComplex<ComplexOf<T>> = true;

// Calls `visitor` with a zero of the arithmetic type for a pair of dtypes.
template <class Visitor>
constexpr auto visit_arithmetic(DType a, DType b, Visitor visitor) {
  if (is_complex(a) || is_complex(b)) {
    return visitor(Complex{});
  }
  const bool has_64_bits = element_size(a) == 8 || element_size(b) == 8;
  if (is_integer(a) && is_integer(b) && has_64_bits) {
    return visitor(Integer{});
  }
  // Integers of up to 32 bits, and their differences, are exact in double.
  if (is_integer(a) || is_integer(b) || has_64_bits) {
    return visitor(0.0);
  }
  return visitor(0.0F);
}

template <class Value>
constexpr bool is_arithmetic_of(DType a, DType b) {
  return visit_arithmetic(a, b, [](auto value) { return std::is_same_v<decltype(value), Value>; });
}

template <class Value, class A, class B>
inline constexpr bool kIsArithmeticOf = is_arithmetic_of<Value>(dtype_of(A{}), dtype_of(B{}));

template <class A, class B>
using ArithmeticOf = std::conditional_t<
    kIsArithmeticOf<float, A, B>, float,
    std::conditional_t<kIsArithmeticOf<double, A, B>, double,
                       std::conditional_t<kIsArithmeticOf<Integer, A, B>, Integer, Complex>>>;

// Whether some partner makes `Value` the arithmetic type of an operand of type `Stored`.
template <class Value, class Stored>
inline constexpr bool kWidensTo =
    kIsArithmeticOf<Value, Stored,
                    std::conditional_t<std::is_same_v<Value, Integer>, int64_t, Value>>;

// The conversions below select with masks, not branches, so that loops over them vectorize.
TORCHCLOSE_INLINE uint32_t mask_if(bool condition) { return 0U - static_cast<uint32_t>(condition); }

template <int kWidth, int kMantissaBits, int kBias, Specials kSpecials>
TORCHCLOSE_INLINE float decode(uint32_t bits) {
  constexpr uint32_t kSign = 1U << (kWidth - 1);
  constexpr uint32_t kMinNormal = (128U - kBias) << 23;
  const uint32_t magnitude = bits & (kSign - 1);
  // A subnormal is decoded as if its exponent field were 1, less the implicit leading bit.
  const uint32_t subnormal = mask_if(magnitude < (1U << kMantissaBits));
  const uint32_t rebiased =
      (magnitude << (23 - kMantissaBits)) + ((127U - kBias) << 23) + (subnormal & (1U << 23));
  uint32_t result = to_bits(bit_cast<float>(rebiased) - bit_cast<float>(subnormal & kMinNormal));
  if constexpr (kSpecials == Specials::kIeee) {
    result |= mask_if(magnitude >= kSign - (1U << kMantissaBits)) & 0x7f800000U;
  } else {
    result |= mask_if(kSpecials == Specials::kNanOnly ? magnitude == kSign - 1 : bits == kSign);
  }
  return bit_cast<float>(result | ((bits & kSign) << (32 - kWidth)));
}

// The exact value of a real element, in a built-in type.
template <class T>
TORCHCLOSE_INLINE T value_of(T x) {
  return x;
}

TORCHCLOSE_INLINE int32_t value_of(Bool x) { return x.bits != 0 ? 1 : 0; }

TORCHCLOSE_INLINE float value_of(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

TORCHCLOSE_INLINE float value_of(Half x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
#else
  return decode<16, 10, 15, Specials::kIeee>(x.bits);
#endif
}

template <int kMantissaBits, int kBias, Specials kSpecials>
TORCHCLOSE_INLINE float value_of(Float8<kMantissaBits, kBias, kSpecials> x) {
  return decode<8, kMantissaBits, kBias, kSpecials>(x.bits);
}

TORCHCLOSE_INLINE float value_of(Float8E8M0 x) {
  // The top mantissa bit makes code 0 into 2^-127 and code 255 into NaN.
  const uint32_t code = x.bits;
  return bit_cast<float>((code << 23) | (mask_if(((code + 1) & 0xfe) == 0) & (1U << 22)));
}

template <class T>
TORCHCLOSE_INLINE Integer split(T x) {
  if constexpr (sizeof(T) < 8) {
    return {0.0, static_cast<double>(x)};
  } else {
    // Each half is placed in the mantissa of a power of two: AVX2 has no 64-bit conversion.
    constexpr uint64_t kOffset = std::is_signed_v<T> ? uint64_t{1} << 63 : 0;
    const uint64_t bits = static_cast<uint64_t>(x) ^ kOffset;
    return {bit_cast<double>(to_bits(0x1p84) | (bits >> 32)) - (0x1p84 + kOffset),
            bit_cast<double>(to_bits(0x1p52) | (bits & 0xffffffffU)) - 0x1p52};
  }
}

template <class Value, class Stored>
TORCHCLOSE_INLINE Value widen(Stored x) {
  if constexpr (std::is_same_v<Value, Stored>) {
    return x;
  } else if constexpr (kIsComplex<Stored>) {
    return {value_of(x.real), value_of(x.imag)};
  } else if constexpr (kIsComplex<Value>) {
    return {widen<double>(x), 0.0};
  } else if constexpr (std::is_same_v<Value, Integer>) {
    return split(value_of(x));
  } else {
    return static_cast<Value>(value_of(x));
  }
}

// PyTorch cannot negate bool or float8, so the operators refuse negative views of them.
template <class Stored>
TORCHCLOSE_INLINE Stored negated(Stored x) {
  if constexpr (kIsComplex<Stored>) {
    return {negated(x.real), negated(x.imag)};
  } else if constexpr (std::is_floating_point_v<Stored>) {
    return -x;
  } else if constexpr (std::is_integral_v<Stored>) {
    return static_cast<Stored>(uint64_t{0} - static_cast<uint64_t>(x));
  } else if constexpr (sizeof(Stored) == 2) {
    return {static_cast<uint16_t>(x.bits ^ 0x8000U)};
  } else {
    return x;
  }
}

// The element that a conjugate or negative view shows for the stored `x`.
template <class Stored>
TORCHCLOSE_INLINE Stored resolve(Stored x, bool conjugate, bool negate) {
  if constexpr (kIsComplex<Stored>) {
    x.imag = conjugate ? negated(x.imag) : x.imag;
  }
  return negate ? negated(x) : x;
}

}  // namespace torchclose
