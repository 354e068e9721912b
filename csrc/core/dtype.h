// The element types that the kernels read, as they lie in memory.
#pragma once

#include "core/numeric.h"

namespace torchclose {

// Any byte but 0 is true, so a bool view of arbitrary bytes is safe to read.
struct Bool {
  uint8_t bits;
};

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// How a float8 format spells its special values.
enum class Specials { kIeee, kNanOnly, kNegativeZeroIsNan };

template <int kMantissaBits, int kBias, Specials kSpecials>
struct Float8 {
  uint8_t bits;
};

using Float8E4M3 = Float8<3, 7, Specials::kNanOnly>;
using Float8E5M2 = Float8<2, 15, Specials::kIeee>;
using Float8E4M3Uz = Float8<3, 8, Specials::kNegativeZeroIsNan>;
using Float8E5M2Uz = Float8<2, 16, Specials::kNegativeZeroIsNan>;

struct Float8E8M0 {
  uint8_t bits;
};

template <class T>
struct ComplexOf {
  T real, imag;
};

// Each row: the name of the dtype in c10::ScalarType, and its type here.
// Integers come first and complex types last: the predicates below rely on it.
#define TORCHCLOSE_DTYPES(X)        \
  X(Bool, Bool)                     \
  X(Byte, uint8_t)                  \
  X(Char, int8_t)                   \
  X(UInt16, uint16_t)               \
  X(Short, int16_t)                 \
  X(UInt32, uint32_t)               \
  X(Int, int32_t)                   \
  X(UInt64, uint64_t)               \
  X(Long, int64_t)                  \
  X(Float8_e4m3fn, Float8E4M3)      \
  X(Float8_e5m2, Float8E5M2)        \
  X(Float8_e4m3fnuz, Float8E4M3Uz)  \
  X(Float8_e5m2fnuz, Float8E5M2Uz)  \
  X(Float8_e8m0fnu, Float8E8M0)     \
  X(BFloat16, BFloat16)             \
  X(Half, Half)                     \
  X(Float, float)                   \
  X(Double, double)                 \
  X(ComplexHalf, ComplexOf<Half>)   \
  X(ComplexFloat, ComplexOf<float>) \
  X(ComplexDouble, ComplexOf<double>)

enum class DType : uint8_t {
#define TORCHCLOSE_ENUMERATOR(name, type) name,
  TORCHCLOSE_DTYPES(TORCHCLOSE_ENUMERATOR)
#undef TORCHCLOSE_ENUMERATOR
};

#define TORCHCLOSE_OVERLOAD(name, type) \
  constexpr DType dtype_of(type /*element*/) { return DType::name; }
TORCHCLOSE_DTYPES(TORCHCLOSE_OVERLOAD)
#undef TORCHCLOSE_OVERLOAD

// Calls `visitor` with a zero of the type that `dtype` names.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visitor>
TORCHCLOSE_INLINE constexpr auto visit_dtype(DType dtype, Visitor visitor) {
  switch (dtype) {
#define TORCHCLOSE_CASE(name, type) \
  case DType::name:                 \
    return visitor(std::type_identity_t<type>{});
    TORCHCLOSE_DTYPES(TORCHCLOSE_CASE)
#undef TORCHCLOSE_CASE
  }
  __builtin_unreachable();
}

constexpr int element_size(DType dtype) {
  return visit_dtype(dtype, [](auto element) { return static_cast<int>(sizeof(element)); });
}

constexpr bool is_integer(DType dtype) { return dtype <= DType::Long; }

constexpr bool is_complex(DType dtype) { return dtype >= DType::ComplexHalf; }

constexpr bool is_real_float(DType dtype) { return !is_integer(dtype) && !is_complex(dtype); }

// The pairs of dtypes that get kernels of their own; all others are widened as they are loaded.
// Calls `visitor` with a zero of each type, and returns false if the pair is not among them.
template <class Visitor>
bool visit_common_pair(DType a, DType b, Visitor visitor) {
  const auto offer = [&](auto x, auto y) {
    const bool match = a == dtype_of(x) && b == dtype_of(y);
    if (match) {
      visitor(x, y);
    }
    return match;
  };
  const auto offer_with_float = [&](auto x) {
    return offer(x, x) || offer(x, 0.0F) || offer(0.0F, x);
  };
  return offer(0.0F, 0.0F) || offer(0.0, 0.0) || offer_with_float(BFloat16{}) ||
         offer_with_float(Half{});
}

}  // namespace torchclose
