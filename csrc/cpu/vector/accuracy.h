// The ordinary cases of accuracy::add_element, on lanes of T. Actual and the baseline are stored as
// A, and expected as E.
#pragma once

template <class T>
struct ErrorLanes {
  Vector<T> expected;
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
    const Floats e = to_floats(low, high);
    return {e, {vabs(e), error(a), error(b)}};
  } else {
    const Vector<T> e = load<T>(expected);
    return {e, {vabs(e), vabs(difference(a, e)), vabs(difference(b, e))}};
  }
}

template <class T>
using Quantities = Vector<T>[accuracy::kQuantities];

template <class T>
struct ColumnLanes {
  Vector<T> left_out;
  Quantities<T> sums, maxima;
};

// Unlike lane_total and largest_lane it takes few steps, since short rows need it often.
template <class T, class Combine>
[[gnu::always_inline]] inline T reduce_lanes(Vector<T> lanes, Combine combine) {
  using Piece [[gnu::vector_size(16)]] = T;
  Piece pieces[sizeof(lanes) / 16];
  memcpy(pieces, &lanes, sizeof(lanes));
  Piece x = pieces[0];
  for (size_t i = 1; i < sizeof(lanes) / 16; ++i) {
    x = combine(x, pieces[i]);
  }
  if constexpr (sizeof(T) == 4) {
    x = combine(x, Piece{x[2], x[3], x[2], x[3]});
  }
  return combine(x[0], x[1]);
}

// Turns a row into the quantities that count in its slices, and zeros for all other elements. It
// deals with fills and equal infinities itself, and notes the rare elements.
template <class T, class A, class E>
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
    for (; i + kLanes<T> <= count; i += kLanes<T>) {
      prefetch(accuracy::kActual, actual + i);
      prefetch(accuracy::kExpected, expected + i);
      prefetch(accuracy::kBaseline, baseline + i);
      const Mask<T> selected = mask == nullptr ? ~Mask<T>{} : selected_lanes(mask + i);
      step(actual + i, expected + i, baseline + i, selected, i, *to++, result);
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
    whole.cells[accuracy::kTallies].count += static_cast<double>(fills_ + infinite_);
    accuracy::Totals& fills = whole.cells[accuracy::kFills];
    fills.count += static_cast<double>(fills_);
    for (int q = 0; q < accuracy::kQuantities && fills_ > 0; ++q) {
      fills.sums[q] += lane_total<double>(fill_squares_[q]);
      fills.maxima[q] = larger<double>(largest_lane<T>(fill_maxima_[q]), fills.maxima[q]);
    }
  }

 private:
  static constexpr bool kIsFloat = std::is_same_v<T, float>;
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

  // `first` is the column of the first lane.
  [[gnu::always_inline]] void step(const A* actual, const E* expected, const A* baseline,
                                   Mask<T> selected, int64_t first, Quantities<T>& to,
                                   RowTotals& result) {
    ErrorLanes<T> lanes = measure_errors<T, false>(actual, expected, baseline);
    if (bits(selected & can_be_summed(lanes) & (lanes.expected > T{accuracy::kFill})) !=
        kAllLanes<T>) [[unlikely]] {
      lanes = measure_errors<T, true>(actual, expected, baseline);
      sort_out(lanes, selected, first, result);
    }
    for (int q = 0; q < accuracy::kQuantities; ++q) {
      to[q] = lanes.of[q];
    }
  }

  [[gnu::always_inline]] void sort_out(ErrorLanes<T>& lanes, Mask<T> selected, int64_t first,
                                       RowTotals& result) {
    const auto& [size, error, other] = lanes.of;
    const Vector<T> rounding = static_cast<T>(tile_.eps) * size;
    const Mask<T> is_like_fill = selected & (lanes.expected <= T{accuracy::kFill}) &
                                 (error <= rounding) & (other <= rounding);
    const Mask<T> is_fill = is_like_fill & (size <= kLargestFill);
    const Mask<T> is_infinite = selected & (size == kInfinity<T>)&(error + other == 0);
    const Mask<T> counted = selected & ~is_like_fill & can_be_summed(lanes);
    for (uint32_t rare = bits(selected & ~(is_fill | is_infinite | counted)); rare != 0;
         rare &= rare - 1) {
      result.rare[result.rare_count++] = static_cast<int16_t>(first + __builtin_ctz(rare));
    }
    result.totals.count -= __builtin_popcount(bits(~counted));
    if (columns_ != nullptr) {
      columns_[first / kLanes<T>].left_out += zero_unless<T>(~counted, splat(T{1}));
    }
    infinite_ += __builtin_popcount(bits(is_infinite));
    if (bits(is_fill) != 0) {
      add_fills(lanes, is_fill);
    }
    for (Vector<T>& x : lanes.of) {
      x = zero_unless<T>(counted, x);
    }
  }

  [[gnu::always_inline]] void add_fills(const ErrorLanes<T>& lanes, Mask<T> is_fill) {
    fills_ += __builtin_popcount(bits(is_fill));
    for (int q = 0; q < accuracy::kQuantities; ++q) {
      const Vector<T> x = zero_unless<T>(is_fill, lanes.of[q]);
      fill_maxima_[q] = vmax(fill_maxima_[q], x);
      if constexpr (kIsFloat) {
        const Doubles low = to_doubles<0>(x);
        const Doubles high = to_doubles<1>(x);
        fill_squares_[q] += multiply_add(high, high, low * low);
      } else {
        fill_squares_[q] += x * x;
      }
    }
  }

  const AccuracyTile& tile_;
  ColumnLanes<T>* columns_;
  Quantities<double> fill_squares_ = {};
  Quantities<T> fill_maxima_ = {};
  int64_t fills_ = 0, infinite_ = 0;
};

// Adds up what a RowMeasurer has written. `totals` comes with its count.
template <class T>
void add_row(const Quantities<T>* row, int64_t steps, ColumnLanes<T>* columns,
             accuracy::Totals& totals, accuracy::Whole& whole) {
  Quantities<T> sums = {};
  Quantities<T> maxima = {};
  Quantities<T> squares = {};
  for (int64_t i = 0; i < steps; ++i) {
#pragma GCC unroll 3
    for (int q = 0; q < accuracy::kQuantities; ++q) {
      const Vector<T> x = row[i][q];
      sums[q] += x;
      maxima[q] = vmax(maxima[q], x);
      squares[q] = multiply_add(x, x, squares[q]);
      if (columns != nullptr) {
        columns[i].sums[q] += x;
        columns[i].maxima[q] = vmax(x, columns[i].maxima[q]);
      }
    }
  }
  const auto sum = [](auto x, auto y) { return x + y; };
  accuracy::Totals& of_whole = whole.cells[accuracy::kSquares];
  of_whole.count += totals.count;
  whole.cells[accuracy::kTallies].count += totals.count;
#pragma GCC unroll 3
  for (int q = 0; q < accuracy::kQuantities; ++q) {
    const T top = reduce_lanes<T>(maxima[q], [](auto x, auto y) { return x > y ? x : y; });
    totals.sums[q] = reduce_lanes<T>(sums[q], sum);
    totals.maxima[q] = top;
    of_whole.maxima[q] = larger<double>(top, of_whole.maxima[q]);
    if (top > 0x1p-45F && top < 0x1p50F) {
      of_whole.sums[q] += reduce_lanes<T>(squares[q], sum);
    } else if (top > 0) {  // the squares may have left the range of T
      Vector<T> scaled{};
      for (int64_t i = 0; i < steps; ++i) {
        const Vector<T> x = row[i][q] / top;
        scaled = multiply_add(x, x, scaled);
      }
      whole.add_square(q, top, reduce_lanes<T>(scaled, sum));
    }
  }
}

// Two loops for each row, since one would run out of registers.
template <class T, class A, class E>
void fold_accuracy(const AccuracyTile& tile, accuracy::Whole& whole, ColumnTotals* totals,
                   RowTotals* rows) {
  auto* columns = totals == nullptr ? nullptr : reinterpret_cast<ColumnLanes<T>*>(totals->fields);
  RowMeasurer<T, A, E> measurer(tile, columns);
  Quantities<T> quantities[kMaxColumns / kLanes<T>];
  for (int64_t row = 0; row < tile.rows; ++row) {
    measurer.measure(row, quantities, rows[row]);
    add_row<T>(quantities, divide_up(tile.columns, kLanes<T>), columns, rows[row].totals, whole);
  }
  measurer.finish(whole);
  if (totals != nullptr) {
    totals->rows += tile.rows;
  }
}

template <class T>
void take_columns(ColumnTotals& from, int64_t count, accuracy::Totals* totals) {
  auto* columns = reinterpret_cast<ColumnLanes<T>*>(from.fields);
  for (int64_t i = 0; i < count; ++i) {
    const ColumnLanes<T>& lanes = columns[i / kLanes<T>];
    totals[i].count = static_cast<double>(from.rows) - lanes.left_out[i % kLanes<T>];
    for (int q = 0; q < accuracy::kQuantities; ++q) {
      totals[i].sums[q] = lanes.sums[q][i % kLanes<T>];
      totals[i].maxima[q] = lanes.maxima[q][i % kLanes<T>];
    }
  }
  memset(from.fields, 0, divide_up(count, kLanes<T>) * sizeof(ColumnLanes<T>));
  from.rows = 0;
}

// NOLINTNEXTLINE(misc-definitions-in-headers): once in each instruction set's namespace
AccuracyKernels accuracy_kernels_for(const accuracy::Problem& problem) {
  const DType actual = problem.inputs[accuracy::kActual].dtype;
  const DType expected = problem.inputs[accuracy::kExpected].dtype;
  const DType baseline = problem.inputs[accuracy::kBaseline].dtype;
  AccuracyKernels kernels{{}, 0, nullptr, take_columns<float>};
  const auto offer = [&]<class A, class E>(A a, E e) {
    if (actual == dtype_of(a) && baseline == actual && expected == dtype_of(e)) {
      kernels.fold = fold_accuracy<float, A, E>;
    }
  };
  const auto offer_each = [&](auto a) { offer(a, a), offer(a, 0.0F), offer(a, 0.0); };
  offer_each(BFloat16{}), offer_each(Half{}), offer_each(0.0F);
  if (kernels.fold != nullptr) {
    return kernels;
  }
  const auto widened_to = [&]<class T>(T) {
    return AccuracyKernels{{widener<T>(actual), widener<T>(expected), widener<T>(baseline)},
                           sizeof(T),
                           fold_accuracy<T, T, T>,
                           take_columns<T>};
  };
  const bool is_narrow =
      is_arithmetic_of<float>(actual, expected) && is_arithmetic_of<float>(baseline, expected);
  return is_narrow ? widened_to(0.0F) : widened_to(0.0);
}
