// The kernels that measure accuracy, and the choice among them.
#pragma once

template <class T, class A, class E, bool kInUnits = false>
void fold_accuracy(const AccuracyTile& tile, accuracy::Whole& whole, ColumnTotals* totals,
                   RowTotals* rows) {
  static_assert(sizeof(Columns<T>) <= sizeof(totals->fields));
  auto* columns = totals == nullptr ? nullptr : reinterpret_cast<Columns<T>*>(totals->fields);
  RowFolder<T, A, E, kInUnits> folder(tile, columns, whole);
  for (int64_t row = 0; row < tile.rows; ++row) {
    folder.fold(row, rows[row]);
  }
  folder.end_tile();
  if (totals != nullptr) {
    totals->rows += tile.rows;
  }
}

template <class T>
void clear_columns(ColumnTotals& totals, int64_t count) {
  auto& columns = *reinterpret_cast<Columns<T>*>(totals.fields);
  memset(columns.counted, 0, divide_up(count, kLanes<T>) * sizeof(*columns.counted));
  memset(columns.left_out, 0, divide_up(count, kLanes<T>) * sizeof(*columns.left_out));
  totals.rows = 0;
}

template <class T>
void add_columns(const ColumnTotals& from, const accuracy::Run& run, const accuracy::Dim& dim,
                 accuracy::Totals* cells) {
  const auto& columns = *reinterpret_cast<const Columns<T>*>(from.fields);
  for (int64_t i = 0; i < run.length; ++i) {
    const int64_t step = i / kLanes<T>;
    const int64_t lane = i % kLanes<T>;
    accuracy::Totals totals{static_cast<double>(from.rows) - columns.left_out[step][lane], {}, {}};
    for (int q = 0; q < accuracy::kQuantities; ++q) {
      totals.sums[q] = columns.counted[step].sums[q][lane];
      totals.maxima[q] = columns.counted[step].maxima[q][lane];
    }
    cells[dim.cell_at(run.column + i)].merge(totals);
  }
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
                           clear_columns<T>,
                           add_columns<T>};
  };
  if (problem.task == accuracy::Task::kUnits) {
    return widened_to(0.0, fold_accuracy<double, double, double, true>);
  }
  AccuracyKernels kernels{{}, 0, nullptr, clear_columns<float>, add_columns<float>};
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
