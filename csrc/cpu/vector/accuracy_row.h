// Adds the rows of a tile to the totals that measure accuracy, in one pass over each.
#pragma once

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

// Runs of ordinary elements take a loop that stays in registers. Any other step is sorted lane by
// lane, which deals with fills and equal infinities, and notes the rare elements.
template <class T, class A, class E, bool kInUnits>
class RowFolder {
 public:
  // `columns` may be null.
  [[gnu::always_inline]] RowFolder(const AccuracyTile& tile, Columns<T>* columns,
                                   accuracy::Whole& whole)
      : sorter_(tile), tile_(tile), columns_(columns), whole_(whole) {}

  [[gnu::always_inline]] void fold(int64_t row_number, RowTotals& result) {
    const Inputs row = inputs_of(row_number);
    RowLanes<T> totals{};
    result.rare_count = 0;
    result.totals.count = static_cast<double>(divide_up(tile_.columns, kWidth) * kWidth);
    for (int64_t i = 0, end = 0; i < tile_.columns;) {
      end = i < end ? end : end_of_selected(row, i);
      i = add_ordinary(row, i, end, totals);
      if (i < tile_.columns) {
        RowLanes<T> in_memory;  // so that `totals` never has an address
        in_memory.assign(totals);
        i = add_others(row_number, i, in_memory, result);
        totals.assign(in_memory);
      }
    }
    end_row(row_number, totals, result.totals);
  }

  [[gnu::always_inline]] void end_tile() const {
    whole_.cells[accuracy::kTallies].count += static_cast<double>(fills_ + equal_infinities_);
    accuracy::Totals& fills = whole_.cells[accuracy::kFills];
    fills.count += static_cast<double>(fills_);
    for (int q = 0; q < accuracy::kQuantities && fills_ > 0; ++q) {
      fills.sums[q] += lane_total<double>(fill_squares_[q]);
      fills.maxima[q] = larger<double>(largest_lane<T>(fill_maxima_[q]), fills.maxima[q]);
    }
  }

 private:
  static constexpr int64_t kWidth = kLanes<T>;
  static constexpr int64_t kLine = 64 / sizeof(A);  // the elements in a cache line of actual
  // Fewer ordinary steps in a row, as under a random mask, do not pay for changing loops.
  static constexpr int kStepsOfRun = 8;
  static constexpr bool kIsFloat = std::is_same_v<T, float>;
  // While a row's largest value is between these, its squares can be summed as they are.
  static constexpr T kLeastSquared = kIsFloat ? 0x1p-45 : accuracy::kLeastModerate;
  static constexpr T kMostSquared = kIsFloat ? 0x1p50 : accuracy::kMostModerate;

  struct Inputs {
    const A* actual;
    const E* expected;
    const A* baseline;
    const Bool* mask;                  // may be null
    uintptr_t ahead[accuracy::kMask];  // what to prefetch beside each input's first element

    [[gnu::always_inline]] void prefetch(int64_t i, int64_t count) const {
      prefetch_lines(ahead[accuracy::kActual] + i * sizeof(A), count * sizeof(A));
      prefetch_lines(ahead[accuracy::kExpected] + i * sizeof(E), count * sizeof(E));
      prefetch_lines(ahead[accuracy::kBaseline] + i * sizeof(A), count * sizeof(A));
    }
  };

  // Into the second-level cache, since the first is full of the columns' totals.
  [[gnu::always_inline]] static void prefetch_lines(uintptr_t address, uintptr_t bytes) {
    for (uintptr_t byte = 0; byte < bytes; byte += 64) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): the address may lie beyond the input
      __builtin_prefetch(reinterpret_cast<const void*>(address + byte), 0, 2);
    }
  }

  [[gnu::always_inline]] Inputs inputs_of(int64_t row) const {
    const auto start = [&](accuracy::Input input) {
      return tile_.inputs[input].first + row * tile_.inputs[input].row_bytes;
    };
    const auto ahead = [&](accuracy::Input input) {
      return reinterpret_cast<uintptr_t>(start(input)) + tile_.inputs[input].bytes_ahead;
    };
    return {reinterpret_cast<const A*>(start(accuracy::kActual)),
            reinterpret_cast<const E*>(start(accuracy::kExpected)),
            reinterpret_cast<const A*>(start(accuracy::kBaseline)),
            reinterpret_cast<const Bool*>(start(accuracy::kMask)),
            {ahead(accuracy::kActual), ahead(accuracy::kExpected), ahead(accuracy::kBaseline)}};
  }

  [[gnu::always_inline]] static uint32_t bits(Mask<T> mask) { return lane_bits((Vector<T>)mask); }

  // Where the whole steps from `i` on end that the mask selects entirely.
  [[gnu::always_inline]] int64_t end_of_selected(const Inputs& row, int64_t i) const {
    const void* gap = row.mask == nullptr ? nullptr : memchr(row.mask + i, 0, tile_.columns - i);
    return (gap == nullptr ? tile_.columns : static_cast<const Bool*>(gap) - row.mask) & -kWidth;
  }

  // Returns the column of the first step from `i` on that may not be ordinary, or `end`.
  [[gnu::always_inline]] int64_t add_ordinary(const Inputs& row, int64_t i, int64_t end,
                                              RowLanes<T>& totals) {
    ColumnLanes<T>* column = columns_ == nullptr ? nullptr : columns_->counted + i / kWidth;
    while (true) {
      row.prefetch(i, kLine);
#pragma GCC unroll 4
      for (int64_t step = 0; step < kLine / kWidth; ++step, i += kWidth) {
        if (i >= end) {
          return i;
        }
        ErrorLanes<T> lanes;
        if (!measure_ordinary(row, i, lanes)) [[unlikely]] {
          return i;
        }
        totals.add(lanes);
        if (column != nullptr) {
          column++->add(lanes);
        }
      }
    }
  }

  // For a whole step that the mask selects. Returns true only if all of its lanes count.
  [[gnu::always_inline]] bool measure_ordinary(const Inputs& row, int64_t i,
                                               ErrorLanes<T>& lanes) const {
    if constexpr (kInUnits) {
      const SortedLanes<T> step =
          sorted(row.actual + i, row.expected + i, row.baseline + i, ~Mask<T>{});
      lanes = step.errors;
      return bits(step.counted) == kAllLanes<T>;
    } else {
      lanes = measure_errors<T, false>(row.actual + i, row.expected + i, row.baseline + i);
      return sorter_.are_all_ordinary(lanes);
    }
  }

  // Takes the steps from `i` on until they are ordinary again, and returns the next column.
  [[gnu::noinline]] int64_t add_others(int64_t row_number, int64_t i, RowLanes<T>& totals,
                                       RowTotals& result) {
    const Inputs row = inputs_of(row_number);
    for (int ordinary_steps = 0; i < tile_.columns && ordinary_steps < kStepsOfRun;) {
      row.prefetch(i, kWidth);
      const SortedLanes<T> step = sorted_step(row, i);
      const ErrorLanes<T> counted = only_where(step.counted, step.errors);
      totals.add(counted);
      if (columns_ != nullptr) {
        columns_->counted[i / kWidth].add(counted);
      }
      if (bits(step.counted) == kAllLanes<T>) {
        ++ordinary_steps;
        i += kWidth;
        continue;
      }
      ordinary_steps = 0;
      for (uint32_t rare = bits(step.rare); rare != 0; rare &= rare - 1) {
        result.rare[result.rare_count++] = static_cast<int16_t>(i + __builtin_ctz(rare));
      }
      // Half of a causal mask is repeats of one such step.
      const bool is_all_fill = bits(step.fills | step.equal_infinities) == kAllLanes<T>;
      const int64_t end = is_all_fill ? end_of_repeats(row, i) : i + kWidth;
      leave_out(step, i / kWidth, (end - i) / kWidth, result);
      i = end;
    }
    return i;
  }

  [[gnu::always_inline]] SortedLanes<T> sorted_step(const Inputs& row, int64_t i) const {
    Mask<T> selected = ~Mask<T>{};
    if (i + kWidth <= tile_.columns) {
      if (row.mask != nullptr) {
        for (int lane = 0; lane < kWidth; ++lane) {
          selected[lane] = row.mask[i + lane].bits;
        }
      }
      return sorted(row.actual + i, row.expected + i, row.baseline + i, selected != 0);
    }
    A actual[kWidth] = {};
    E expected[kWidth] = {};
    A baseline[kWidth] = {};
    selected = Mask<T>{};
    for (int lane = 0; lane < kWidth && i + lane < tile_.columns; ++lane) {
      actual[lane] = row.actual[i + lane];
      expected[lane] = row.expected[i + lane];
      baseline[lane] = row.baseline[i + lane];
      selected[lane] = row.mask == nullptr || row.mask[i + lane].bits != 0 ? -1 : 0;
    }
    return sorted(actual, expected, baseline, selected);
  }

  [[gnu::always_inline]] SortedLanes<T> sorted(const A* actual, const E* expected,
                                               const A* baseline, Mask<T> selected) const {
    if constexpr (kInUnits) {
      return sorter_.sorted_in_units(load<T>(actual), load<T>(expected), load<T>(baseline),
                                     selected);
    } else {
      return sorter_.sorted(actual, expected, baseline, selected);
    }
  }

  // Where the steps end that have the same bits as the one at `first`, or a step sooner.
  [[gnu::always_inline]] int64_t end_of_repeats(const Inputs& row, int64_t first) const {
    constexpr int64_t kCount = kPerRegister<A>;
    int64_t i = first + kWidth;
    for (; i + kCount <= tile_.columns; i += kCount) {
      row.prefetch(i, kCount);
      const Mask<float> changes = changed_bits(row.actual + i) | changed_bits(row.expected + i) |
                                  changed_bits(row.baseline + i);
      if (lane_bits((Floats)(changes != 0)) != 0 ||
          (row.mask != nullptr && memchr(row.mask + i, 0, kCount) != nullptr)) {
        break;
      }
    }
    return i;
  }

  // Between as many elements as a register of actual has, and those that lie a step before them.
  template <class Stored>
  [[gnu::always_inline]] static Mask<float> changed_bits(const Stored* at) {
    Mask<float> changes{};
    for (int64_t i = 0; i < kPerRegister<A>; i += kPerRegister<Stored>) {
      changes |= read_register<int32_t>(at + i) ^ read_register<int32_t>(at + i - kWidth);
    }
    return changes;
  }

  // For `count` steps like this one, from the step `first` on.
  [[gnu::always_inline]] void leave_out(const SortedLanes<T>& step, int64_t first, int64_t count,
                                        RowTotals& result) {
    const auto in_all = [count](uint32_t lanes) { return count * __builtin_popcount(lanes); };
    result.totals.count -= static_cast<double>(in_all(bits(~step.counted)));
    for (int64_t at = first; at < first + count && columns_ != nullptr; ++at) {
      columns_->left_out[at] += zero_unless<T>(~step.counted, splat(T{1}));
    }
    equal_infinities_ += in_all(bits(step.equal_infinities));
    if (bits(step.fills) != 0) {
      fills_ += in_all(bits(step.fills));
      const ErrorLanes<T> fills = only_where(step.fills, step.errors);
      for (int q = 0; q < accuracy::kQuantities; ++q) {
        fill_maxima_[q] = vmax(fill_maxima_[q], fills.of[q]);
        fill_squares_[q] += wide_squares(fills.of[q]) * static_cast<double>(count);
      }
    }
  }

  [[gnu::always_inline]] static Doubles wide_squares(Vector<T> x) {
    if constexpr (kIsFloat) {
      return to_doubles<0>(x) * to_doubles<0>(x) + to_doubles<1>(x) * to_doubles<1>(x);
    } else {
      return x * x;
    }
  }

  // `result` comes with its count.
  [[gnu::always_inline]] void end_row(int64_t row_number, const RowLanes<T>& totals,
                                      accuracy::Totals& result) {
    accuracy::Totals& of_whole = whole_.cells[accuracy::kSquares];
    of_whole.count += result.count;
    whole_.cells[accuracy::kTallies].count += result.count;
#pragma GCC unroll 3
    for (int q = 0; q < accuracy::kQuantities; ++q) {
      const T top = reduce_lanes<T>(totals.maxima[q], [](auto x, auto y) { return x > y ? x : y; });
      result.sums[q] = reduce_lanes<T>(totals.sums[q], [](auto x, auto y) { return x + y; });
      result.maxima[q] = top;
      of_whole.maxima[q] = larger<double>(top, of_whole.maxima[q]);
      if (top > kLeastSquared && top < kMostSquared) {
        of_whole.sums[q] +=
            reduce_lanes<T>(totals.squares[q], [](auto x, auto y) { return x + y; });
      } else if (top > 0) {
        whole_.add_square(q, top, squares_in_units_of(top, row_number, q));
      }
    }
  }

  // Reads the row again.
  [[gnu::noinline]] T squares_in_units_of(T unit, int64_t row_number, int q) const {
    const Inputs row = inputs_of(row_number);
    Vector<T> squares{};
    for (int64_t i = 0; i < tile_.columns; i += kWidth) {
      const SortedLanes<T> step = sorted_step(row, i);
      const Vector<T> x = zero_unless<T>(step.counted, step.errors.of[q]) / unit;
      squares = multiply_add(x, x, squares);
    }
    return reduce_lanes<T>(squares, [](auto x, auto y) { return x + y; });
  }

  const LaneSorter<T> sorter_;
  Quantities<double> fill_squares_ = {};
  Quantities<T> fill_maxima_ = {};
  const AccuracyTile& tile_;
  Columns<T>* const columns_;
  accuracy::Whole& whole_;
  int64_t fills_ = 0, equal_infinities_ = 0;
};
