// The fold of compare. One scan finds a tile's maxima and sums; only a tile that sets a new
// maximum is read again, to find where. In those passes a row's last register overlaps the one
// before it.
#pragma once

// Where many pairs tie with a maximum, as under a constant error, LineWatch has every tile read
// again. So it is set aside while more than about one tile in so many raises an alarm, after a few.
inline constexpr int kWeightOfLineAlarm = 12;
inline constexpr int kMostLineAlarms = 3 * kWeightOfLineAlarm;

// By the cheapest watch that can tell how many pairs miss. The sums do not depend on the watch.
template <class Row>
Scan planned_scan(const Batch& batch, const Tolerance& tolerance, const Lattice& lattice,
                  const Record& so_far, ScanPlan& plan) {
  const bool is_careful = plan.is_careful();
  if constexpr (kMayWatchByLines<Row>) {
    plan.line_alarms = larger(plan.line_alarms - 1, 0);
    if (!is_careful && plan.line_alarms < kMostLineAlarms && so_far.tolerance_used <= 1 &&
        can_watch_by_lines(batch, tolerance)) {
      const Scan found =
          scan<Row, false, false, LineWatch>(batch, tolerance, lattice, so_far, plan);
      const bool has_alarm = found.may_miss_more || found.needs_more_atol || found.ratio_may_rise;
      plan.line_alarms += has_alarm ? kWeightOfLineAlarm : 0;
      if (!found.may_miss_more) {
        return found;
      }
    }
  }
  const auto run =
      tolerance.symmetric
          ? (is_careful ? scan<Row, true, true> : scan<Row, false, true>)
          : (is_careful ? scan<Row, true, Row::kPerPair> : scan<Row, false, Row::kPerPair>);
  return run(batch, tolerance, lattice, so_far, plan);
}

// Scans, changing the plan until every sum stays well within the range of its type. That also shows
// that the values were finite and that no difference overflowed. Empty if no plan will do.
template <class Row>
std::optional<Scan> checked_scan(const Batch& batch, const Tolerance& tolerance,
                                 const Lattice& lattice, const Record& so_far, ScanPlan& plan) {
  using T = typename Row::T;
  while (true) {
    const Scan found = planned_scan<Row>(batch, tolerance, lattice, so_far, plan);
    const bool is_in_range = found.error_squares < kGreatestSum<T> &&
                             found.a_squares < kGreatestSum<T> && found.b_squares < kGreatestSum<T>;
    const bool has_no_error = is_in_range && found.max_abs_error == 0;
    const ScanPlan next{has_no_error
                            ? plan.errors
                            : next_size<T>(plan.errors, found.error_squares, so_far.error_squares),
                        next_size<T>(plan.a, found.a_squares, so_far.a_squares),
                        next_size<T>(plan.b, found.b_squares, so_far.b_squares),
                        plan.drops_nonfinite, plan.line_alarms};
    if (found.has_inexact_lanes || std::isnan(found.error_squares) ||
        (next == plan && !is_in_range)) {
      if (std::exchange(plan.drops_nonfinite, true)) {
        return std::nullopt;
      }
    } else if (next != plan) {
      plan = next;
    } else {
      const bool bound_may_overflow =
          tolerance.rtol > 1 && (plan.a == Size::kHuge || plan.b == Size::kHuge);
      return bound_may_overflow ? std::nullopt : std::optional(found);
    }
  }
}

// The lowest position of a finite pair that uses `used` of its bound, or -1.
template <class Row>
int64_t locate_worst(const Batch& batch, const Tolerance& tolerance, const Positions& positions,
                     typename Row::T used) {
  using Value = typename Row::Value;
  using T = Real<Value>;
  const ToleranceLanes<T> lanes(tolerance);
  const bool ascending = positions.start + batch.count() <= positions.columns ||
                         positions.row_stride >= positions.columns * positions.column_stride;
  uint64_t lowest = ~uint64_t{0};
  for (int64_t r = 0; r < batch.rows; ++r) {
    const Row row(batch, r);
    for (int64_t start = 0; start < row.count && !row.is_left_out(); start += kLanes<Value>) {
      const int64_t i = smaller(start, row.count - kLanes<Value>);
      const auto a = load<Value>(row.a + i);
      const auto b = load<Value>(row.b + i);
      const GapLanes<T> gap = measure_lanes<Value>(a, b, lanes.symmetric);
      const Vector<T> share = gap.error / lanes.bound(gap.scale, row.atol_lanes(i));
      const Mask<T> hits =
          (vmax(share, Vector<T>{}) == used) & finite_lanes<Value>(a) & finite_lanes<Value>(b);
      for (uint32_t bits = lane_bits((Vector<T>)hits); bits != 0; bits &= bits - 1) {
        const int64_t at = r * row.count + i + __builtin_ctz(bits);
        if (batch.selects(at)) {
          lowest = smaller<uint64_t>(positions.at(at), lowest);
          if (ascending) {
            return static_cast<int64_t>(lowest);
          }
        }
      }
    }
  }
  return static_cast<int64_t>(lowest);
}

// Walks backwards: where errors grow along the data, the first lane that it meets settles it.
template <class Row>
void raise_required_atol(const Batch& batch, const Tolerance& tolerance, Record& record) {
  using Value = typename Row::Value;
  using T = Real<Value>;
  const ToleranceLanes<T> lanes(tolerance);
  for (int64_t r = batch.rows - 1; r >= 0; --r) {
    const Row row(batch, r);
    for (int64_t end = row.count; end > 0 && !row.is_left_out(); end -= kLanes<Value>) {
      const int64_t i = larger<int64_t>(end - kLanes<Value>, 0);
      const auto a = load<Value>(row.a + i);
      const auto b = load<Value>(row.b + i);
      const GapLanes<T> gap = measure_lanes<Value>(a, b, lanes.symmetric);
      const Mask<T> beyond = lanes.may_exceed(gap, splat(static_cast<T>(record.required_atol))) &
                             finite_lanes<Value>(a) & finite_lanes<Value>(b);
      for (uint32_t bits = lane_bits((Vector<T>)beyond); bits != 0; bits &= bits - 1) {
        const int64_t at = i + __builtin_ctz(bits);
        note_required_atol(widen<Value>(row.a[at]), widen<Value>(row.b[at]), tolerance, record);
      }
    }
  }
}

template <class Row>
void add_to_record(const Batch& batch, const Tolerance& tolerance, const Lattice& lattice,
                   const Positions& positions, ScanPlan& plan, Record& record) {
  using T = typename Row::T;
  const bool is_rare =
      batch.columns < kScanStep<Row> || batch.has_rare_atol || is_rare_tolerance(tolerance.rtol);
  const std::optional<Scan> scanned =
      is_rare ? std::nullopt : checked_scan<Row>(batch, tolerance, lattice, record, plan);
  // An infinite rtol times 0 leaves atol in the rule, and a NaN in the scan.
  if (!scanned ||
      (tolerance.rtol == kInfinity<double> &&
       greatest_ratios<Row>(batch, tolerance, Record::empty()).relative == kInfinity<T>)) {
    return add_by_rule<Row>(batch, tolerance, lattice, positions, record);
  }
  Record found = Record::empty();
  found.mismatches = scanned->mismatches;
  found.nonfinite_mismatches = scanned->nonfinite_mismatches;
  found.max_abs_error = scanned->max_abs_error;
  found.error_squares = unscaled<T>(scanned->error_squares, plan.errors, plan.errors);
  found.a_squares = unscaled<T>(scanned->a_squares, plan.a, plan.a);
  found.b_squares = unscaled<T>(scanned->b_squares, plan.b, plan.b);
  found.products = unscaled<T>(scanned->products, plan.a, plan.b);
  found.max_ulp = scanned->max_ulp.most > larger(scanned->max_ulp.least, record.max_ulp)
                      ? greatest_ulp<Row>(batch, lattice)
                      : scanned->max_ulp.least;
  // A tie counts where the tile may hold a lower index.
  const bool may_tie = record.is_new_worst(record.tolerance_used, positions.lowest);
  if (may_tie || scanned->ratio_may_rise) {
    const Ratios<T> ratios =
        greatest_ratios<Row>(batch, tolerance, may_tie ? Record::empty() : record);
    found.max_rel_error = ratios.relative;
    found.tolerance_used = ratios.used;
  }
  if (record.is_new_worst(found.tolerance_used, positions.lowest)) {
    found.worst_index =
        locate_worst<Row>(batch, tolerance, positions, static_cast<T>(found.tolerance_used));
  }
  record.merge(found);
  if (scanned->needs_more_atol) {
    raise_required_atol<Row>(batch, tolerance, record);
  }
}
