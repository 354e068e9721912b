// The single mismatches that a failure's message names.
#pragma once

#include "core/ulp.h"

namespace torchclose {

// The format in which PyTorch's message takes its differences. Ours must name the same elements.
struct Rounding {
  int shift;  // mantissa bits that the format lacks; 0 leaves values alone
  double min_normal, subnormal_rounder, largest;
  bool both_integers;  // their difference is exact, and only its ratio is rounded
};

inline Rounding message_rounding(DType a, DType b) {
  const bool both_integers = is_integer(a) && is_integer(b);
  const auto is_narrow = [](DType dtype) {
    return dtype == DType::BFloat16 || dtype == DType::Half || dtype == DType::Float ||
           dtype == DType::ComplexFloat;
  };
  if (!both_integers && !(is_narrow(a) && is_narrow(b))) {
    return {};
  }
  const DType format = a == b && !both_integers ? a : DType::Float;
  const Precision precision = precision_of(format);
  const Lattice lattice = is_arithmetic_of<float>(a, b) ? coarser_lattice(format, format)
                                                        : coarser_lattice(format, DType::Double);
  const double largest =
      std::ldexp(2 - std::ldexp(1.0, -precision.mantissa_bits), 1 - precision.min_exponent);
  return {lattice.shift, lattice.min_normal, lattice.subnormal_rounder, largest, both_integers};
}

// To nearest, ties to even, for a size that is not negative.
template <class T>
TORCHCLOSE_INLINE T rounded(T size, Rounding rounding) {
  if (rounding.shift == 0) {
    return size;
  }
  const Bits<T> dropped = (Bits<T>{1} << rounding.shift) - 1;
  const Bits<T> bits = to_bits(size);
  const T normal = bit_cast<T>((bits + dropped / 2 + ((bits >> rounding.shift) & 1)) & ~dropped);
  const T rounder = static_cast<T>(rounding.subnormal_rounder);
  const T subnormal = (size + rounder) - rounder;
  const T limited = normal > static_cast<T>(rounding.largest) ? kInfinity<T> : normal;
  return size >= static_cast<T>(rounding.min_normal) ? limited : subnormal;
}

template <class T>
struct Differences {
  T absolute, relative;
};

template <class Value>
TORCHCLOSE_INLINE Differences<Real<Value>> differences(Value a, Value b, Rounding rounding) {
  auto gap = measure(a, b, false);
  if constexpr (kIsComplex<Value>) {
    gap.error = modulus(rounded(std::fabs(a.real - b.real), rounding),
                        rounded(std::fabs(a.imag - b.imag), rounding));
  }
  const auto absolute = rounded(gap.error, rounding);
  return {rounding.both_integers ? gap.error : absolute,
          rounded(absolute / rounded(gap.scale, rounding), rounding)};
}

// An invalid atol leaves a pair no bound at all.
TORCHCLOSE_INLINE Tolerance for_ratios(Tolerance tolerance, double atol) {
  return is_valid_atol(atol) ? with_atol(tolerance, atol) : Tolerance{};
}

// For a finite pair. 0 / 0 counts as 0.
template <class Value>
TORCHCLOSE_INLINE double tolerance_used(Value a, Value b, Tolerance tolerance) {
  using T = Real<Value>;
  const Gap<T> gap = measure(a, b, tolerance.symmetric);
  const T limit = bound(gap.scale, tolerance);
  if (is_ordinary(gap, limit)) {
    return larger<T>(gap.error / limit, 0);
  }
  const Rescaled wide = rescale(a, b, tolerance);
  return larger(wide.gap.error / wide.limit, 0.0);
}

template <class T>
using Rank = std::make_signed_t<Bits<T>>;

// Orders scores that are not negative as torch.max does, with NaN highest.
template <class T>
TORCHCLOSE_INLINE Rank<T> rank_of(T score) {
  constexpr Bits<T> kMagnitude = ~Bits<T>{0} >> 1;
  return static_cast<Rank<T>>(score <= kInfinity<T> ? to_bits(score) & kMagnitude : kMagnitude);
}

struct Leader {
  int64_t rank;  // of a double; -1 if there is no such element
  int64_t index;

  TORCHCLOSE_INLINE bool beats(Leader other) const {
    return rank > other.rank || (rank == other.rank && index < other.index);
  }
};

inline constexpr int kWorstKept = 3;

struct Notable {
  Leader first, by_absolute, by_relative, by_tolerance_used[kWorstKept];

  TORCHCLOSE_INLINE static Notable empty() {
    constexpr Leader kNone{-1, -1};
    return {kNone, kNone, kNone, {kNone, kNone, kNone}};
  }

  TORCHCLOSE_INLINE static void offer(Leader& leader, Leader challenger) {
    leader = challenger.beats(leader) ? challenger : leader;
  }

  TORCHCLOSE_INLINE void offer_worst(Leader challenger) {
    for (Leader& leader : by_tolerance_used) {
      const Leader before = leader;
      offer(leader, challenger);
      challenger = challenger.beats(before) ? before : challenger;
    }
  }

  // For a mismatch.
  template <class Value>
  TORCHCLOSE_INLINE void add(Value a, Value b, int64_t index, Tolerance tolerance,
                             Rounding rounding) {
    const auto found = differences(a, b, rounding);
    offer(first, {0, index});
    offer(by_absolute, {rank_of<double>(found.absolute), index});
    offer(by_relative, {rank_of<double>(found.relative), index});
    if (is_finite(a) && is_finite(b)) {
      offer_worst({rank_of(tolerance_used(a, b, tolerance)), index});
    }
  }

  TORCHCLOSE_INLINE void merge(const Notable& other) {
    offer(first, other.first);
    offer(by_absolute, other.by_absolute);
    offer(by_relative, other.by_relative);
    for (const Leader leader : other.by_tolerance_used) {
      offer_worst(leader);
    }
  }
};

}  // namespace torchclose
