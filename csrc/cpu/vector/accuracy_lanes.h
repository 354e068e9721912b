// The ordinary cases of accuracy::add_element, on lanes of T. Actual and the baseline are stored as
// A, and expected as E.
#pragma once

template <class T>
struct ErrorLanes {
  Vector<T> of[accuracy::kQuantities];
};

// With kSettlesEqual, equal infinities have no error. Without it their error is NaN.
template <class T, bool kSettlesEqual, class A, class E>
[[gnu::always_inline]] inline ErrorLanes<T> measure_errors(const A* actual, const E* expected,
                                                           const A* baseline) {
  const auto difference = [](auto x, auto y) {
    return kSettlesEqual ? (decltype(x))((decltype(x != y))(x - y) & (x != y)) : x - y;
  };
  const Vector<T> a = load<T>(actual);
  const Vector<T> b = load<T>(baseline);
  if constexpr (sizeof(E) > sizeof(T)) {
    const Doubles low = load<double>(expected);
    const Doubles high = load<double>(expected + kLanes<double>);
    const auto error = [&](Floats x) {
      return vabs(to_floats(difference(to_doubles<0>(x), low), difference(to_doubles<1>(x), high)));
    };
    return {{vabs(to_floats(low, high)), error(a), error(b)}};
  } else {
    const Vector<T> e = load<T>(expected);
    return {{vabs(e), vabs(difference(a, e)), vabs(difference(b, e))}};
  }
}

template <class T>
[[gnu::always_inline]] inline ErrorLanes<T> only_where(Mask<T> keep, const ErrorLanes<T>& lanes) {
  return {{zero_unless<T>(keep, lanes.of[0]), zero_unless<T>(keep, lanes.of[1]),
           zero_unless<T>(keep, lanes.of[2])}};
}

// A lane is in at most one of the masks.
template <class T>
struct SortedLanes {
  ErrorLanes<T> errors;
  Mask<T> counted;  // in its slices
  Mask<T> fills, equal_infinities;
  Mask<T> rare;  // left to accuracy::add_element
};

// Tells the kinds of elements apart.
template <class T>
class LaneSorter {
 public:
  [[gnu::always_inline]] explicit LaneSorter(const AccuracyTile& tile)
      : low_(static_cast<T>(tile.fill.low)),
        high_(static_cast<T>(tile.fill.high)),
        cut_(static_cast<T>(tile.fill.cut)),
        nearness_(static_cast<T>(tile.nearness)),
        ordinary_limit_(splat(smaller(smaller(low_, cut_), kMostSummed))) {}

  // True only if `sorted` would count every lane. No term is negative, not even a NaN, so their
  // bits are in the order of their values.
  [[gnu::always_inline]] bool are_all_ordinary(const ErrorLanes<T>& lanes) const {
    const auto& [size, error, other] = lanes.of;
    return lane_bits((Vector<T>)((Mask<T>)(size + error + other) - (Mask<T>)ordinary_limit_)) ==
           kAllLanes<T>;
  }

  template <class A, class E>
  [[gnu::always_inline]] SortedLanes<T> sorted(const A* actual, const E* expected,
                                               const A* baseline, Mask<T> selected) const {
    const ErrorLanes<T> lanes = measure_errors<T, true>(actual, expected, baseline);
    const auto& [size, error, other] = lanes.of;
    const Vector<T> near = nearness_ * size;
    const Mask<T> is_like_fill = selected & ((size >= cut_) | ((size >= low_) & (size <= high_)));
    const Mask<T> is_fill = is_like_fill & (error <= near) & (other <= near) &
                            (size >= kLeastFill) & (size <= kLargestFill);
    const Mask<T> is_infinite = selected & (error + other == 0) & (size > kLargest<T>);
    const Mask<T> counted = selected & ~is_like_fill & (size + error + other < kMostSummed);
    return {.errors = {{size, error, other}},
            .counted = counted,
            .fills = is_fill,
            .equal_infinities = is_infinite,
            .rare = selected & ~(is_fill | is_infinite | counted)};
  }

  // For accuracy::Task::kUnits.
  [[gnu::always_inline]] static SortedLanes<T> sorted_in_units(Vector<T> actual, Vector<T> expected,
                                                               Vector<T> unit, Mask<T> selected) {
    const Vector<T> error = vabs(actual - expected);
    const Vector<T> ratio = zero_unless<T>(error != 0, error / vabs(unit));
    const Mask<T> is_unjudged = (vabs(unit) > kLargest<T>)&(error <= kLargest<T>);
    const Mask<T> counted = selected & ~is_unjudged & (ratio * ratio < kMostSummed);
    const Mask<T> is_same_infinity = actual == expected;
    return {.errors = {{Vector<T>{}, ratio, ratio * ratio}},
            .counted = counted,
            .fills = Mask<T>{},
            .equal_infinities = Mask<T>{},
            .rare = selected & ~(counted | is_unjudged | is_same_infinity)};
  }

 private:
  static constexpr bool kIsFloat = std::is_same_v<T, float>;
  static constexpr T kLeastFill =
      kIsFloat ? std::numeric_limits<float>::min() : accuracy::kLeastModerate;
  static constexpr T kLargestFill = kIsFloat ? kLargest<float> : accuracy::kMostModerate;
  // A column's sums are in T.
  static constexpr T kMostSummed = kLargest<T> / 0x1p24;

  const T low_, high_, cut_, nearness_;
  const Vector<T> ordinary_limit_;
};

template <class T>
using Quantities = Vector<T>[accuracy::kQuantities];

// The totals of adjacent columns, one in each lane.
template <class T>
struct ColumnLanes {
  Quantities<T> sums, maxima;

  [[gnu::always_inline]] void add(const ErrorLanes<T>& lanes) {
#pragma GCC unroll 3
    for (int q = 0; q < accuracy::kQuantities; ++q) {
      sums[q] += lanes.of[q];
      maxima[q] = vmax(lanes.of[q], maxima[q]);
    }
  }
};

// What ColumnTotals::fields holds. Ordinary elements leave `left_out` alone, so it lies apart.
template <class T>
struct Columns {
  ColumnLanes<T> counted[kMaxColumns / kLanes<T>];
  Vector<T> left_out[kMaxColumns / kLanes<T>];
};

// The totals of one row, spread over the lanes.
template <class T>
struct RowLanes {
  Quantities<T> sums, maxima, squares;

  [[gnu::always_inline]] void add(const ErrorLanes<T>& lanes) {
#pragma GCC unroll 3
    for (int q = 0; q < accuracy::kQuantities; ++q) {
      sums[q] += lanes.of[q];
      maxima[q] = vmax(maxima[q], lanes.of[q]);
      squares[q] = multiply_add(lanes.of[q], lanes.of[q], squares[q]);
    }
  }

  // GCC copies a whole struct in pieces of 16 bytes, which stall the wider loads that follow.
  [[gnu::always_inline]] void assign(const RowLanes& other) {
#pragma GCC unroll 3
    for (int q = 0; q < accuracy::kQuantities; ++q) {
      sums[q] = other.sums[q];
      maxima[q] = other.maxima[q];
      squares[q] = other.squares[q];
    }
  }
};
