// The fold of compare. One scan finds a tile's maxima and sums; only a tile that sets a new
// maximum is read again, to find where. In those passes a row's last register overlaps the one
// before it.
#pragma once

template <class Row, class Stored>
bool is_all_zero(const Batch& batch, const Stored* Row::*side) {
  using Value = typename Row::Value;
  auto zero = ~Mask<Real<Value>>{};
  for (int64_t r = 0; r < batch.rows; ++r) {
    const Row row(batch, r);
    for (int64_t i = 0; i < row.count && !row.is_left_out(); i += kLanes<Value>) {
      const auto lanes = row.values(row.*side, smaller(i, row.count - kLanes<Value>));
      if constexpr (std::is_same_v<Value, Integer>) {
        zero &= lanes.high + lanes.low == 0;
      } else {
        zero &= same_lanes<Value>(lanes, decltype(lanes){}, false) | ~finite_lanes<Value>(lanes);
      }
    }
  }
  return lane_bits((Vector<Real<Value>>)zero) == kAllLanes<Value>;
}

// Empty unless every sum stayed well within the range of its type, which also shows that the
// values were finite and too small for a bound to overflow.
template <class Row, bool kCareful>
std::optional<Scan> checked_scan(const Batch& batch, const Tolerance& tolerance,
                                 const Lattice& lattice, const Record& so_far) {
  const auto run =
      tolerance.symmetric ? scan<Row, kCareful, true> : scan<Row, kCareful, Row::kPerPair>;
  const Scan found = run(batch, tolerance, lattice, so_far);
  constexpr bool kFloat = std::is_same_v<typename Row::Value, float>;
  constexpr double kLeast = kFloat ? (kCareful ? 0 : 0x1p-90) : 0x1p-800;
  // Attention masks hold the lowest float, whose square only a double can sum.
  const double most = kFloat ? (kCareful && tolerance.rtol < 0.5 ? 0x1p300 : 0x1p120) : 0x1p800;
  const double errors = found.record.error_squares.value;
  const double a_squares = found.record.a_squares.value;
  const double b_squares = found.record.b_squares.value;
  const bool is_valid = !found.has_inexact_lanes && errors + a_squares + b_squares < most &&
                        (errors >= kLeast || found.record.max_abs_error == 0) &&
                        (a_squares >= kLeast || is_all_zero(batch, &Row::a)) &&
                        (b_squares >= kLeast || is_all_zero(batch, &Row::b));
  return is_valid ? std::optional(found) : std::nullopt;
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
      const Mask<T> hits = (vmax(share, Vector<T>{}) == used) & finite_lanes<Value>(a) &
                           finite_lanes<Value>(b) & row.selected(i);
      for (uint32_t bits = lane_bits((Vector<T>)hits); bits != 0; bits &= bits - 1) {
        lowest = smaller<uint64_t>(positions.at(r * row.count + i + __builtin_ctz(bits)), lowest);
        if (ascending) {
          return static_cast<int64_t>(lowest);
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
      const auto a = row.values(row.a, i);
      const auto b = row.values(row.b, i);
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

// Returns false, with the record untouched, if the batch needs the whole rule.
template <class Row>
bool add_vectors(const Batch& batch, const Tolerance& tolerance, const Lattice& lattice,
                 const Positions& positions, Record& record) {
  using T = typename Row::T;
  if (batch.columns < kScanStep<Row> || batch.has_rare_atol || is_rare_tolerance(tolerance.rtol)) {
    return false;
  }
  std::optional<Scan> scanned;
  if (tolerance.rtol < kInfinity<double>) {
    scanned = checked_scan<Row, false>(batch, tolerance, lattice, record);
  }
  if (!scanned) {
    scanned = checked_scan<Row, true>(batch, tolerance, lattice, record);
  }
  if (!scanned) {
    return false;
  }
  Scan& found = *scanned;
  // A tie counts where the tile may hold a lower index.
  const bool may_tie = record.is_new_worst(record.tolerance_used, positions.lowest);
  if (may_tie || found.ratio_may_rise) {
    const Ratios<T> ratios =
        greatest_ratios<Row>(batch, tolerance, may_tie ? Record::empty() : record);
    found.record.max_rel_error = ratios.relative;
    found.record.tolerance_used = ratios.used;
  }
  if (record.is_new_worst(found.record.tolerance_used, positions.lowest)) {
    found.record.worst_index =
        locate_worst<Row>(batch, tolerance, positions, static_cast<T>(found.record.tolerance_used));
  }
  record.merge(found.record);
  if (found.needs_more_atol) {
    raise_required_atol<Row>(batch, tolerance, record);
  }
  return true;
}

template <class Row>
void add_to_record(const Batch& batch, const Tolerance& tolerance, const Lattice& lattice,
                   const Positions& positions, Record& record) {
  if (!add_vectors<Row>(batch, tolerance, lattice, positions, record)) {
    add_by_whole_rule<Row>(batch, tolerance, lattice, positions, record);
  }
}
