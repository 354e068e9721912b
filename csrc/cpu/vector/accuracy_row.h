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
using Quantities = Vector<T>[accuracy::kQuantities];

template <class T>
struct ColumnLanes {
  Vector<T> left_out;
  Quantities<T> sums, maxima;
};

// Turns a row into the quantities that count in its slices, and zeros for all other elements. It
// deals with fills and equal infinities itself, and notes the rare elements.
template <class T, class A, class E, bool kInUnits>
class RowMeasurer {
 public:
  RowMeasurer(const AccuracyTile& tile, ColumnLanes<T>* columns) : tile_(tile), columns_(columns) {}

  [[gnu::always_inline]] void measure(int64_t row, Quantities<T>* to, RowTotals& result) {
    const auto start = [&](accuracy::Input input) {
      return tile_.inputs[input].first + row * tile_.inputs[input].row_bytes;
    };
    const auto* actual = reinterpret_cast<const A*>(start(accuracy::kActual));
    const auto* expected = reinterpret_cast<const E*>(start(accuracy::kExpected));
    const auto* baseline = reinterpret_cast<const A*>(start(accuracy::kBaseline));
    const auto* mask = reinterpret_cast<const Bool*>(start(accuracy::kMask));
    const int64_t count = tile_.columns;
    result.rare_count = 0;
    result.totals.count = static_cast<double>(divide_up(count, kLanes<T>) * kLanes<T>);
    int64_t i = 0;
    for (bool was_all_fill = false; i + kLanes<T> <= count; i += kLanes<T>) {
      prefetch(accuracy::kActual, actual + i);
      prefetch(accuracy::kExpected, expected + i);
      prefetch(accuracy::kBaseline, baseline + i);
      const Mask<T> selected = mask == nullptr ? ~Mask<T>{} : selected_lanes(mask + i);
      // Half of a causal mask is such repeats.
      if (was_all_fill && bits(selected) == kAllLanes<T> && repeats(actual + i) &&
          repeats(expected + i) && repeats(baseline + i)) {
        leave_out(~Mask<T>{}, i, result);
        for (Vector<T>& x : *to++) {
          x = Vector<T>{};
        }
      } else {
        was_all_fill = step(actual + i, expected + i, baseline + i, selected, i, *to++, result);
      }
    }
    if (i < count) {
      A a[kLanes<T>] = {};
      E e[kLanes<T>] = {};
      A b[kLanes<T>] = {};
      Mask<T> selected{};
      for (int lane = 0; lane < kLanes<T> && i + lane < count; ++lane) {
        a[lane] = actual[i + lane];
        e[lane] = expected[i + lane];
        b[lane] = baseline[i + lane];
        selected[lane] = mask == nullptr || mask[i + lane].bits != 0 ? -1 : 0;
      }
      step(a, e, b, selected, i, *to, result);
    }
  }

  void finish(accuracy::Whole& whole) const {
    whole.cells[accuracy::kTallies].count += static_cast<double>(all_.finite + all_.infinite);
    accuracy::Totals& fills = whole.cells[accuracy::kFills];
    fills.count += static_cast<double>(all_.finite);
    for (int q = 0; q < accuracy::kQuantities && all_.finite > 0; ++q) {
      fills.sums[q] += lane_total<double>(all_.squares[q]);
      fills.maxima[q] = larger<double>(largest_lane<T>(fill_maxima_[q]), fills.maxima[q]);
    }
  }

 private:
  static constexpr bool kIsFloat = std::is_same_v<T, float>;
  static constexpr T kLeastFill =
      kIsFloat ? std::numeric_limits<float>::min() : accuracy::kLeastModerate;
  static constexpr T kLargestFill = kIsFloat ? kLargest<float> : accuracy::kMostModerate;
  // A column's sums are in T.
  static constexpr T kMostSummed = kLargest<T> / 0x1p24;

  [[gnu::always_inline]] static uint32_t bits(Mask<T> mask) { return lane_bits((Vector<T>)mask); }

  [[gnu::always_inline]] static Mask<T> selected_lanes(const Bool* mask) {
    Mask<T> lanes{};
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      lanes[lane] = mask[lane].bits;
    }
    return lanes != 0;
  }

  [[gnu::always_inline]] static Mask<T> can_be_summed(const ErrorLanes<T>& lanes) {
    return lanes.of[0] + lanes.of[1] + lanes.of[2] < kMostSummed;
  }

  [[gnu::always_inline]] void prefetch(accuracy::Input input, const void* at) const {
    const uintptr_t address = reinterpret_cast<uintptr_t>(at) + tile_.inputs[input].bytes_ahead;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the address may lie beyond the input
    __builtin_prefetch(reinterpret_cast<const void*>(address));
  }

  template <class Stored>
  [[gnu::always_inline]] static bool repeats(const Stored* at) {
    // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): only the same bits are a repeat
    return memcmp(at, at - kLanes<T>, kLanes<T> * sizeof(Stored)) == 0;
  }

  // `first` is the column of the first lane. Returns whether all lanes are fills.
  [[gnu::always_inline]] bool step(const A* actual, const E* expected, const A* baseline,
                                   Mask<T> selected, int64_t first, Quantities<T>& to,
                                   RowTotals& result) {
    if constexpr (kInUnits) {
      step_in_units(load<T>(actual), load<T>(expected), load<T>(baseline), selected, first, to,
                    result);
      return false;
    }
    ErrorLanes<T> lanes = measure_errors<T, false>(actual, expected, baseline);
    const bool is_ordinary = bits(selected & can_be_summed(lanes) &
                                  (lanes.of[accuracy::kSize] < least_fill_)) == kAllLanes<T>;
    if (!is_ordinary) [[unlikely]] {
      lanes = measure_errors<T, true>(actual, expected, baseline);
      sort_out(lanes, selected, first, result);
    }
    for (int q = 0; q < accuracy::kQuantities; ++q) {
      to[q] = lanes.of[q];
    }
    return !is_ordinary && latest_.finite + latest_.infinite == kLanes<T>;
  }

  [[gnu::always_inline]] void step_in_units(Vector<T> actual, Vector<T> expected, Vector<T> unit,
                                            Mask<T> selected, int64_t first, Quantities<T>& to,
                                            RowTotals& result) {
    const Vector<T> error = vabs(actual - expected);
    const Vector<T> ratio = zero_unless<T>(error != 0, error / vabs(unit));
    const Mask<T> is_unjudged = (vabs(unit) > kLargest<T>)&(error <= kLargest<T>);
    const Mask<T> counted = selected & ~is_unjudged & (ratio * ratio < kMostSummed);
    to[accuracy::kSize] = Vector<T>{};
    to[accuracy::kError] = zero_unless<T>(counted, ratio);
    to[accuracy::kBaselineError] = zero_unless<T>(counted, ratio * ratio);
    if (bits(counted) != kAllLanes<T>) {
      const Mask<T> is_same_infinity = actual == expected;
      note_rare(selected & ~(counted | is_unjudged | is_same_infinity), first, result);
      leave_out(~counted, first, result);
    }
  }

  [[gnu::always_inline]] static void note_rare(Mask<T> lanes, int64_t first, RowTotals& result) {
    for (uint32_t rare = bits(lanes); rare != 0; rare &= rare - 1) {
      result.rare[result.rare_count++] = static_cast<int16_t>(first + __builtin_ctz(rare));
    }
  }

  [[gnu::always_inline]] void sort_out(ErrorLanes<T>& lanes, Mask<T> selected, int64_t first,
                                       RowTotals& result) {
    const auto& [size, error, other] = lanes.of;
    const Vector<T> near = static_cast<T>(tile_.nearness) * size;
    const Mask<T> is_like_fill = selected & ((size >= cut_) | ((size >= low_) & (size <= high_)));
    const Mask<T> is_fill = is_like_fill & (error <= near) & (other <= near) &
                            (size >= kLeastFill) & (size <= kLargestFill);
    const Mask<T> is_infinite = selected & (error + other == 0) & (size > kLargest<T>);
    const Mask<T> counted = selected & ~is_like_fill & can_be_summed(lanes);
    note_rare(selected & ~(is_fill | is_infinite | counted), first, result);
    latest_.finite = __builtin_popcount(bits(is_fill));
    latest_.infinite = __builtin_popcount(bits(is_infinite));
    for (int q = 0; q < accuracy::kQuantities; ++q) {
      if (latest_.finite > 0) {
        const Vector<T> x = zero_unless<T>(is_fill, lanes.of[q]);
        fill_maxima_[q] = vmax(fill_maxima_[q], x);
        latest_.squares[q] = wide_squares(x);
      }
      lanes.of[q] = zero_unless<T>(counted, lanes.of[q]);
    }
    leave_out(~counted, first, result);
  }

  [[gnu::always_inline]] static Doubles wide_squares(Vector<T> x) {
    if constexpr (kIsFloat) {
      return to_doubles<0>(x) * to_doubles<0>(x) + to_doubles<1>(x) * to_doubles<1>(x);
    } else {
      return x * x;
    }
  }

  // The fills among these lanes are `latest_`.
  [[gnu::always_inline]] void leave_out(Mask<T> lanes, int64_t first, RowTotals& result) {
    result.totals.count -= __builtin_popcount(bits(lanes));
    if (columns_ != nullptr) {
      columns_[first / kLanes<T>].left_out += zero_unless<T>(lanes, splat(T{1}));
    }
    all_.finite += latest_.finite;
    all_.infinite += latest_.infinite;
    for (int q = 0; q < accuracy::kQuantities && latest_.finite > 0; ++q) {
      all_.squares[q] += latest_.squares[q];
    }
  }

  struct Fills {
    Quantities<double> squares;  // of the finite ones
    int64_t finite, infinite;
  };

  const AccuracyTile& tile_;
  ColumnLanes<T>* columns_;
  const T low_ = static_cast<T>(tile_.fill.low);
  const T high_ = static_cast<T>(tile_.fill.high);
  const T cut_ = static_cast<T>(tile_.fill.cut);
  const T least_fill_ = smaller(low_, cut_);
  Fills latest_{}, all_{};
  Quantities<T> fill_maxima_ = {};
};
