// The fold of compare. One scan finds a tile's maxima and sums; only a tile that sets a new
// maximum is scanned again, to find where.
#pragma once

template <class Value, class Stored>
bool is_all_zero(const Stored* from, int64_t count) {
  auto zero = ~Mask<Real<Value>>{};
  for (int64_t i = 0; i < count; i += kLanes<Value>) {
    const auto lanes = load<Value>(from + i);
    if constexpr (std::is_same_v<Value, Integer>) {
      zero &= lanes.high + lanes.low == 0;
    } else {
      zero &= same_lanes<Value>(lanes, decltype(lanes){}, false) | ~finite_lanes<Value>(lanes);
    }
  }
  return lane_bits((Vector<Real<Value>>)zero) == kAllLanes<Value>;
}

// Empty unless every sum stayed well within the range of its type, which also shows that the
// values were finite and too small for a bound to overflow.
template <class Value, bool kCareful, class A, class B>
std::optional<Scan> checked_scan(const A* a, const B* b, int64_t count, const Tolerance& tolerance,
                                 const Lattice& lattice, double required_atol) {
  const auto run =
      tolerance.symmetric ? scan<Value, kCareful, true, A, B> : scan<Value, kCareful, false, A, B>;
  const Scan found = run(a, b, count, tolerance, lattice, required_atol);
  constexpr bool kFloat = std::is_same_v<Value, float>;
  constexpr double kLeast = kFloat ? (kCareful ? 0 : 0x1p-90) : 0x1p-800;
  // Attention masks hold the lowest float, whose square only a double can sum.
  const double most = kFloat ? (kCareful && tolerance.rtol < 0.5 ? 0x1p300 : 0x1p120) : 0x1p800;
  const double errors = found.record.error_squares.value;
  const double a_squares = found.record.a_squares.value;
  const double b_squares = found.record.b_squares.value;
  const bool is_valid = !found.has_inexact_lanes && errors + a_squares + b_squares < most &&
                        (errors >= kLeast || found.record.max_abs_error == 0) &&
                        (a_squares >= kLeast || is_all_zero<Value>(a, count)) &&
                        (b_squares >= kLeast || is_all_zero<Value>(b, count));
  return is_valid ? std::optional(found) : std::nullopt;
}

// The lowest position of a finite pair that uses `used` of its bound, or -1.
template <class Value, class A, class B>
int64_t locate_worst(const A* from_a, const B* from_b, int64_t count, const Tolerance& tolerance,
                     const Positions& positions, Real<Value> used) {
  using T = Real<Value>;
  const ToleranceLanes<T> lanes(tolerance);
  const bool ascending = positions.start + count <= positions.columns ||
                         positions.row_stride >= positions.columns * positions.column_stride;
  uint64_t lowest = ~uint64_t{0};
  for (int64_t i = 0; i < count; i += kLanes<Value>) {
    const auto a = load<Value>(from_a + i);
    const auto b = load<Value>(from_b + i);
    const GapLanes<T> gap = measure_lanes<Value>(a, b, lanes.symmetric);
    const Mask<T> hits = (vmax(gap.error / lanes.bound(gap.scale), Vector<T>{}) == used) &
                         finite_lanes<Value>(a) & finite_lanes<Value>(b);
    for (uint32_t bits = lane_bits((Vector<T>)hits); bits != 0; bits &= bits - 1) {
      lowest = smaller<uint64_t>(positions.at(i + __builtin_ctz(bits)), lowest);
      if (ascending) {
        return static_cast<int64_t>(lowest);
      }
    }
  }
  return static_cast<int64_t>(lowest);
}

// Walks backwards: where errors grow along the data, the first lane that it meets settles it.
template <class Value, class A, class B>
void raise_required_atol(const A* a, const B* b, int64_t count, const Tolerance& tolerance,
                         Record& record) {
  using T = Real<Value>;
  ToleranceLanes<T> required(tolerance);
  for (int64_t i = count - kLanes<Value>; i >= 0; i -= kLanes<Value>) {
    required.atol = splat(static_cast<T>(record.required_atol));
    const auto x = load<Value>(a + i);
    const auto y = load<Value>(b + i);
    const GapLanes<T> gap = measure_lanes<Value>(x, y, required.symmetric);
    const Mask<T> beyond =
        (gap.error > required.bound(gap.scale)) & finite_lanes<Value>(x) & finite_lanes<Value>(y);
    for (uint32_t bits = lane_bits((Vector<T>)beyond); bits != 0; bits &= bits - 1) {
      const int64_t at = i + __builtin_ctz(bits);
      record.note_required_atol(widen<Value>(a[at]), widen<Value>(b[at]), tolerance);
    }
  }
}

// Returns false, with the record untouched, if the tile needs the scalar rule.
template <class Value, class A, class B>
bool add_vectors(const A* a, const B* b, int64_t count, const Tolerance& tolerance,
                 const Lattice& lattice, const Positions& positions, Record& record) {
  if (larger(tolerance.rtol, larger(tolerance.atol, record.required_atol)) > 0x1p60) {
    return false;
  }
  auto scanned = checked_scan<Value, false>(a, b, count, tolerance, lattice, record.required_atol);
  if (!scanned) {
    scanned = checked_scan<Value, true>(a, b, count, tolerance, lattice, record.required_atol);
  }
  if (!scanned) {
    return false;
  }
  Scan& found = *scanned;
  if (record.is_new_worst(found.record.tolerance_used, positions.lowest)) {
    found.record.worst_index = locate_worst<Value>(
        a, b, count, tolerance, positions, static_cast<Real<Value>>(found.record.tolerance_used));
  }
  record.merge(found.record);
  if (found.needs_more_atol) {
    raise_required_atol<Value>(a, b, count, tolerance, record);
  }
  return true;
}

template <class Value, class A, class B>
void add_to_record(const void* a_data, const void* b_data, int64_t count,
                   const Tolerance& tolerance, const Lattice& lattice, const Positions& positions,
                   Record& record) {
  const A* a = static_cast<const A*>(a_data);
  const B* b = static_cast<const B*>(b_data);
  int64_t i = count - count % kScanStep<Value, A>;
  if (i > 0 && !add_vectors<Value>(a, b, i, tolerance, lattice, positions, record)) {
    i = 0;
  }
  for (; i < count; ++i) {
    record.add(widen<Value>(a[i]), widen<Value>(b[i]), positions.at(i), tolerance, lattice);
  }
}
