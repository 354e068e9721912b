// The terms of core/profile.h and the ranks of core/profile_notable.h, for vectors of real pairs.
// Each step rounds as its scalar twin does.
#pragma once

template <class T>
[[gnu::always_inline]] inline Vector<T> kept(Mask<T> keep, Vector<T> x) {
  return (Vector<T>)((Mask<T>)x & keep);
}

template <class Value, class Lanes>
[[gnu::always_inline]] inline Vector<Real<Value>> minus(Lanes a, Lanes b) {
  if constexpr (std::is_same_v<Value, Integer>) {
    return (a.high - b.high) + (a.low - b.low);
  } else {
    return a - b;
  }
}

template <class Value, class Lanes>
[[gnu::always_inline]] inline Mask<Real<Value>> equals(Lanes x, Real<Value> value) {
  if constexpr (std::is_same_v<Value, Integer>) {
    return x.high == value - x.low;
  } else {
    return x == value;
  }
}

// Calls count(term, mask) or sum(term, vector) for each term but kMostUsed.
template <class Value, class Lanes, class Count, class Sum, class T = Real<Value>>
[[gnu::always_inline]] inline void assess_lanes(Lanes a, Lanes b, Mask<T> selected, Mask<T> missed,
                                                const Levels& levels, Count count, Sum sum) {
  const GapLanes<T> gap = measure_lanes<Value>(a, b, false);
  const Vector<T> yardstick = gap.scale + static_cast<T>(levels.typical);
  const Mask<T> a_finite = finite_lanes<Value>(a);
  const Mask<T> b_finite = finite_lanes<Value>(b);
  const Mask<T> measurable = gap.error < kInfinity<T>;
  const Mask<T> summed =
      selected & measurable & ~(gap.error > static_cast<T>(levels.wild) * yardstick);
  const Vector<T> error = minus<Value>(a, b);
  count(kMaskedOut, ~selected);
  count(kMismatches, missed);
  count(kMarginal, missed & measurable & (gap.error <= static_cast<T>(levels.gross) * yardstick));
  count(kActualNonfinite, missed & ~a_finite & b_finite);
  count(kExpectedNonfinite, missed & a_finite & ~b_finite);
  count(kBothNonfinite, missed & ~a_finite & ~b_finite);
  count(kConstant, missed & equals<Value>(a, static_cast<T>(levels.constant)));
  count(kUnsummed, ~summed);
  sum(kError, kept<T>(summed, error));
  sum(kAbsError, kept<T>(summed, gap.error));
  sum(kOutwardError,
      kept<T>(summed & (gap.scale != 0), minus<Value>(b, Lanes{}) < 0 ? -error : error));
  sum(kSize, kept<T>(summed, gap.scale));
}

template <class T>
[[gnu::always_inline]] inline Vector<T> rounded_lanes(Vector<T> size, const Rounding& rounding) {
  if (rounding.shift == 0) {
    return size;
  }
  const Bits<T> dropped = (Bits<T>{1} << rounding.shift) - 1;
  const auto bits = (Vector<Bits<T>>)size;
  const auto normal = (Vector<T>)((bits + dropped / 2 + ((bits >> rounding.shift) & 1)) & ~dropped);
  const T rounder = static_cast<T>(rounding.subnormal_rounder);
  const Vector<T> limited =
      normal > static_cast<T>(rounding.largest) ? splat(kInfinity<T>) : normal;
  return size >= static_cast<T>(rounding.min_normal) ? limited : (size + rounder) - rounder;
}

template <class T>
[[gnu::always_inline]] inline Mask<T> rank_lanes(Vector<T> score) {
  constexpr Rank<T> kMagnitude = ~Bits<T>{0} >> 1;
  return ((Mask<T>)score | ~(score <= kInfinity<T>)) & kMagnitude;
}
