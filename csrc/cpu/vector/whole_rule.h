// All of core/rule.h on lanes of double, for what the ordinary kernels cannot decide: overflows,
// huge tolerances, integers far apart, and short rows.
#pragma once

// A double has over twice the digits of a float, so rounding its result gives that of float.
template <class Value>
[[gnu::always_inline]] inline Doubles rounded_as(Doubles x) {
  return std::is_same_v<Value, float> ? to_doubles<0>(to_floats(x, x)) : x;
}

[[gnu::always_inline]] inline bool any_lane(Mask<double> mask) {
  return lane_bits((Doubles)mask) != 0;
}

[[gnu::always_inline]] inline Doubles modulus_lanes(Doubles x, Doubles y) {
  const Doubles square = x * x + y * y;
  const Mask<double> tiny = square < kMinExactSquare;
  const Mask<double> huge = square == kInfinity<double>;
  const Doubles factor = tiny ? splat(0x1p600) : huge ? splat(0x1p-600) : splat(1.0);
  const Doubles inverse = tiny ? splat(0x1p-600) : huge ? splat(0x1p600) : splat(1.0);
  x *= factor;
  y *= factor;
  return vsqrt(x * x + y * y) * inverse;
}

struct WholeGap {
  Doubles error, scale, excess;
};

template <class Lanes>
[[gnu::always_inline]] inline WholeGap measure_whole(Lanes a, Lanes b, bool symmetric) {
  if constexpr (std::is_same_v<Lanes, ComplexLanes>) {
    const Doubles size = modulus_lanes(b.real, b.imag);
    return {modulus_lanes(a.real - b.real, a.imag - b.imag),
            symmetric ? vmax(modulus_lanes(a.real, a.imag), size) : size, Doubles{}};
  } else if constexpr (std::is_same_v<Lanes, IntegerLanes>) {
    const GapLanes<double> gap = measure_lanes<Integer>(a, b, symmetric);
    const Doubles high = a.high - b.high;
    const Doubles low = a.low - b.low;
    const Doubles lost = low - ((high + low) - high);
    return {gap.error, gap.scale, high + low < 0 ? -lost : lost};
  } else {
    const GapLanes<double> gap = measure_lanes<double>(a, b, symmetric);
    return {gap.error, gap.scale, Doubles{}};
  }
}

template <class Lanes>
[[gnu::always_inline]] inline Lanes scaled(Lanes x, Doubles factor) {
  if constexpr (std::is_same_v<Lanes, ComplexLanes>) {
    return {x.real * factor, x.imag * factor};
  } else {
    return x * factor;
  }
}

// A register of pairs, measured once and judged under any atols.
template <class Value>
class WholeRule {
 public:
  using Wide = std::conditional_t<std::is_same_v<Value, float>, double, Value>;
  using Lanes = decltype(load<Wide>(static_cast<const Wide*>(nullptr)));

  // The gap and the limit are in units of `unit`. Pairs that are not finite have a gap of 0.
  struct Judgement {
    WholeGap gap;
    Doubles limit, unit;
    Mask<double> ordinary, within;
  };

  const Mask<double> selected, finite;
  const Lanes a, b;  // zeros unless `finite`

  [[gnu::always_inline]] WholeRule(Lanes x, Lanes y, Doubles atols, const Tolerance& tolerance)
      : selected(atols != kLeftOut),
        finite(selected & finite_lanes<Wide>(x) & finite_lanes<Wide>(y)),
        a(zero_unless<Wide>(finite, x)),
        b(zero_unless<Wide>(finite, y)),
        tolerance_(tolerance),
        may_pass_((finite | same_lanes<Wide>(x, y, tolerance.equal_nan)) & (atols >= 0)),
        gap_(measure_whole(a, b, tolerance.symmetric)),
        rescaled_(gap_),
        error_(rounded_as<Value>(gap_.error)) {
    if constexpr (std::is_same_v<Value, double> || kIsComplex<Value>) {
      const Mask<double> overflowed = vmax(gap_.error, gap_.scale) == kInfinity<double>;
      if (any_lane(overflowed)) {
        unit_ = overflowed ? splat(4.0) : unit_;
        per_unit_ = overflowed ? splat(0.25) : per_unit_;
        rescaled_ = measure_whole(scaled(a, per_unit_), scaled(b, per_unit_), tolerance.symmetric);
        rescaled_.scale = rescaled_.scale == 0 ? gap_.scale : rescaled_.scale;
      }
    }
  }

  // An invalid atol counts as 0 here.
  [[gnu::always_inline]] Judgement under(Doubles atols) const {
    atols = atols > 0 ? atols : Doubles{};
    const Doubles limit = bound_as<Value>(gap_.scale, atols);
    const Mask<double> ordinary =
        (vmax(error_, gap_.scale) < kInfinity<double>)&(limit < kInfinity<double>);
    Judgement judged{{error_, gap_.scale, gap_.excess}, limit, splat(1.0), ordinary, {}};
    if (any_lane(~ordinary)) {
      atols *= per_unit_;
      const Doubles wide_limit =
          rescaled_.scale == 0 ? atols : bound_as<double>(rescaled_.scale, atols);
      judged.gap.error = ordinary ? error_ : rescaled_.error;
      judged.gap.scale = rescaled_.scale;
      judged.limit = ordinary ? limit : wide_limit;
      judged.unit = unit_;
    }
    judged.within = (judged.gap.error < judged.limit) |
                    ((judged.gap.error == judged.limit) & (judged.gap.excess <= 0));
    return judged;
  }

  // `judged` is under the pairs' own atols.
  [[gnu::always_inline]] Mask<double> misses(const Judgement& judged) const {
    return selected & ~(judged.within & may_pass_);
  }

 private:
  template <class T>
  [[gnu::always_inline]] Doubles bound_as(Doubles scale, Doubles atols) const {
    const Doubles atol = rounded_as<T>(atols);
    const Doubles relative = rounded_as<T>(rounded_as<T>(splat(tolerance_.rtol)) * scale);
    return tolerance_.symmetric ? vmax(relative, atol) : rounded_as<T>(atol + relative);
  }

  const Tolerance& tolerance_;
  const Mask<double> may_pass_;
  const WholeGap gap_;
  WholeGap rescaled_;
  const Doubles error_;  // in the arithmetic type
  Doubles unit_ = splat(1.0), per_unit_ = splat(1.0);
};

// Some pairs of a row in their arithmetic type, so that the whole rule is compiled once for each.
template <class Value>
struct Staged {
  static constexpr int64_t kCapacity = 256;

  // Pairs that are left out fill the last register.
  Value a[kCapacity + kLanes<Value>], b[kCapacity + kLanes<Value>];
  double atols[kCapacity + kLanes<Value>];
  int64_t count;

  template <class Row>
  void fill(const Row& row) {
    count = smaller(row.count, kCapacity);
    widen_all<Value, typename Row::A>(row.a, count, a);
    widen_all<Value, typename Row::B>(row.b, count, b);
    for (int64_t i = 0; i < count; ++i) {
      atols[i] = row.atols[Row::kPerPair ? i : 0];
    }
    for (int64_t i = 0; i < kLanes<Value>; ++i) {
      a[count + i] = b[count + i] = Value{};
      atols[count + i] = kLeftOut;
    }
  }

  [[gnu::always_inline]] Doubles atols_at(int64_t i) const {
    return read_register<double>(atols + i);
  }

  [[gnu::always_inline]] WholeRule<Value> rule_at(int64_t i, const Tolerance& tolerance) const {
    if constexpr (std::is_same_v<Value, float>) {
      return {to_doubles<0>(load<float>(a + i)), to_doubles<0>(load<float>(b + i)), atols_at(i),
              tolerance};
    } else {
      return {load<Value>(a + i), load<Value>(b + i), atols_at(i), tolerance};
    }
  }
};
