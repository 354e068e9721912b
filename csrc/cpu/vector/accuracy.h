// Adds the rows of a tile to the cells that measure accuracy.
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
template <class T, class A, class E, bool kInUnits = false>
void fold_accuracy(const AccuracyTile& tile, accuracy::Whole& whole, ColumnTotals* totals,
                   RowTotals* rows) {
  auto* columns = totals == nullptr ? nullptr : reinterpret_cast<ColumnLanes<T>*>(totals->fields);
  RowMeasurer<T, A, E, kInUnits> measurer(tile, columns);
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
  const auto widened_to = [&]<class T>(T, auto fold) {
    return AccuracyKernels{{widener<T>(actual), widener<T>(expected), widener<T>(baseline)},
                           sizeof(T),
                           fold,
                           take_columns<T>};
  };
  if (problem.task == accuracy::Task::kUnits) {
    return widened_to(0.0, fold_accuracy<double, double, double, true>);
  }
  AccuracyKernels kernels{{}, 0, nullptr, take_columns<float>};
  const auto offer = [&]<class A, class E>(A a, E e) {
    if (actual == dtype_of(a) && baseline == actual && expected == dtype_of(e)) {
      kernels.fold = fold_accuracy<float, A, E>;
    }
  };
  const auto offer_each = [&](auto a) { offer(a, a), offer(a, 0.0F), offer(a, 0.0); };
  offer_each(BFloat16{}), offer_each(Half{}), offer_each(0.0F);
  if (kernels.fold != nullptr && !problem.needs_range_of_double) {
    return kernels;
  }
  const bool is_narrow =
      is_arithmetic_of<float>(actual, expected) && is_arithmetic_of<float>(baseline, expected);
  return is_narrow ? widened_to(0.0F, fold_accuracy<float, float, float>)
                   : widened_to(0.0, fold_accuracy<double, double, double>);
}
