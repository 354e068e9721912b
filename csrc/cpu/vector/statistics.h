// The fold of compare. One scan finds a tile's maxima and sums; only a tile that sets a new
// maximum is scanned again, to find where.
#pragma once

template <class T>
[[gnu::always_inline]] inline T largest_lane(Vector<T> lanes) {
  T result = lanes[0];
  for (size_t lane = 1; lane < sizeof(lanes) / sizeof(T); ++lane) {
    result = larger<T>(lanes[lane], result);
  }
  return result;
}

template <class T>
[[gnu::always_inline]] inline T lane_total(Vector<T> lanes) {
  T result = 0;
  for (size_t lane = 0; lane < sizeof(lanes) / sizeof(T); ++lane) {
    result += lanes[lane];
  }
  return result;
}

template <class Lanes, class Visitor>
[[gnu::always_inline]] inline void visit_part_lanes(Lanes a, Lanes b, Visitor& visitor) {
  if constexpr (std::is_same_v<Lanes, ComplexLanes>) {
    visitor.add_parts(a.real, b.real);
    visitor.add_parts(a.imag, b.imag);
  } else if constexpr (std::is_same_v<Lanes, IntegerLanes>) {
    visitor.add_parts(a.high + a.low, b.high + b.low);
  } else {
    visitor.add_parts(a, b);
  }
}

template <class Value, class Lanes>
[[gnu::always_inline]] inline Lanes zero_unless(Mask<Real<Value>> keep, Lanes x) {
  if constexpr (kIsComplex<Value>) {
    return {zero_unless<double>(keep, x.real), zero_unless<double>(keep, x.imag)};
  } else if constexpr (std::is_same_v<Value, Integer>) {
    return x;
  } else {
    return (Lanes)((Mask<Value>)x & keep);
  }
}

// Sums are kept in double for float values too.
[[gnu::always_inline]] inline void add_products(Doubles& sum, Doubles x, Doubles y) {
  sum = multiply_add(x, y, sum);
}

[[gnu::always_inline]] inline void add_products(Doubles& sum, Floats x, Floats y) {
  add_products(sum, to_doubles<0>(x), to_doubles<0>(y));
  add_products(sum, to_doubles<1>(x), to_doubles<1>(y));
}

// The figures that depend on the values' parts alone, not on the tolerances.
template <class T>
struct PartTotals {
  using Unsigned = Vector<Bits<T>>;

  const Grid grid;
  Unsigned max_ulp{};
  Vector<T> max_a{}, max_b{};
  Doubles a_squares{}, b_squares{}, products{};

  // Mirrors ordinal() in core/ulp.h, with the sign, and leaves a plain grid's shift for later.
  [[gnu::always_inline]] Mask<T> signed_ordinal(Vector<T> x) const {
    auto steps = (Unsigned)vabs(x);
    if (!grid.is_plain) {
      const Vector<T> min_normal = splat(static_cast<T>(grid.min_normal));
      const Vector<T> rounder = splat(static_cast<T>(grid.subnormal_rounder));
      const Unsigned below = (Unsigned)(vmin(vabs(x), min_normal) + rounder) - (Unsigned)rounder;
      const Unsigned above = (Unsigned)vmax(vabs(x), min_normal) - (Unsigned)min_normal;
      const Bits<T> almost_half = (Bits<T>{1} << (grid.shift - 1)) - 1;
      steps = below + ((above + almost_half + ((above >> grid.shift) & 1)) >> grid.shift);
    }
    const Mask<T> negative = (Mask<T>)x < 0;
    return ((Mask<T>)steps ^ negative) - negative;
  }

  [[gnu::always_inline]] void add_parts(Vector<T> a, Vector<T> b) {
    const Mask<T> x = signed_ordinal(a);
    const Mask<T> y = signed_ordinal(b);
    const Unsigned ulp = (Unsigned)(x > y ? x : y) - (Unsigned)(x < y ? x : y);
    max_ulp = ulp > max_ulp ? ulp : max_ulp;
    if constexpr (std::is_same_v<T, double>) {
      max_a = vmax(vabs(a), max_a);
      max_b = vmax(vabs(b), max_b);
    }
    add_products(a_squares, a, a);
    add_products(b_squares, b, b);
    add_products(products, a, b);
  }
};

struct Scan {
  Record record;        // all but worst_index and required_atol
  bool is_valid;        // false if some lane needs the scalar rule, or was not finite
  bool needs_more_atol;
};

// With kMasked, pairs that are not finite are counted and then treated as zeros.
template <class Value, bool kMasked, class A, class B>
[[gnu::noinline]] Scan scan(const A* from_a, const B* from_b, int64_t count,
                            const Tolerance& tolerance, const Grid& grid, double required_atol) {
  using T = Real<Value>;
  using Count = std::make_signed_t<Bits<T>>;
  const ToleranceLanes<T> lanes(tolerance);
  ToleranceLanes<T> required = lanes;
  required.atol = splat(static_cast<T>(required_atol));
  PartTotals<T> parts{grid};
  Vector<T> max_error{}, max_limit{}, max_relative{}, max_used{};
  Mask<T> misses{}, nonfinite_misses{}, beyond_required{}, inexact{};
  Doubles error_squares{};

  for (int64_t i = 0; i < count; i += kLanes<Value>) {
    prefetch_ahead(from_a + i);
    prefetch_ahead(from_b + i);
    auto a = load<Value>(from_a + i);
    auto b = load<Value>(from_b + i);
    if constexpr (kMasked) {
      const Mask<T> finite = finite_lanes<Value>(a) & finite_lanes<Value>(b);
      nonfinite_misses -= ~(finite | same_lanes<Value>(a, b, lanes.equal_nan));
      a = zero_unless<Value>(finite, a);
      b = zero_unless<Value>(finite, b);
    }
    const GapLanes<T> gap = measure_lanes<Value>(a, b, lanes.symmetric);
    const Vector<T> limit = lanes.bound(gap.scale);
    inexact |= gap.inexact;
    misses -= gap.error > limit;
    beyond_required |= gap.error > required.bound(gap.scale);
    max_error = vmax(gap.error, max_error);
    max_limit = vmax(limit, max_limit);
    // vmax drops the NaN of 0 / 0.
    max_relative = vmax(gap.error / gap.scale, max_relative);
    max_used = vmax(gap.error / limit, max_used);
    add_products(error_squares, gap.error, gap.error);
    visit_part_lanes(a, b, parts);
  }

  Record record = Record::empty();
  record.nonfinite_mismatches = lane_total<Count>(nonfinite_misses);
  record.mismatches = lane_total<Count>(misses) + record.nonfinite_mismatches;
  record.max_ulp = largest_lane<Bits<T>>(parts.max_ulp) >> (grid.is_plain ? grid.shift : 0);
  record.tolerance_used = largest_lane<T>(max_used);
  record.max_abs_error = largest_lane<T>(max_error);
  record.max_rel_error = largest_lane<T>(max_relative);
  record.error_squares.value = lane_total<double>(error_squares);
  record.a_squares.value = lane_total<double>(parts.a_squares);
  record.b_squares.value = lane_total<double>(parts.b_squares);
  record.products.value = lane_total<double>(parts.products);
  const bool is_valid = is_finite(record.error_squares.value) && is_finite(lanes.rtol[0]) &&
                        is_finite(largest_lane<T>(max_limit)) && is_finite(required.atol[0]) &&
                        lane_bits((Vector<T>)inexact) == 0 && is_moderate(record.max_abs_error) &&
                        is_moderate(largest_lane<T>(parts.max_a)) &&
                        is_moderate(largest_lane<T>(parts.max_b));
  return {record, is_valid, lane_bits((Vector<T>)beyond_required) != 0};
}

// The lowest position of a finite pair that uses `used` of its bound, or -1.
template <class Value, class A, class B>
int64_t locate_worst(const A* from_a, const B* from_b, int64_t count, const Tolerance& tolerance,
                     const Positions& positions, Real<Value> used) {
  using T = Real<Value>;
  const ToleranceLanes<T> lanes(tolerance);
  const bool ascending = count <= positions.columns ||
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
                 const Grid& grid, const Positions& positions, Record& record) {
  Scan found = scan<Value, false>(a, b, count, tolerance, grid, record.required_atol);
  if (!found.is_valid) {
    found = scan<Value, true>(a, b, count, tolerance, grid, record.required_atol);
  }
  if (!found.is_valid) {
    return false;
  }
  if (record.is_new_worst(found.record.tolerance_used, positions.first)) {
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
                   const Tolerance& tolerance, const Grid& grid, const Positions& positions,
                   Record& record) {
  const A* a = static_cast<const A*>(a_data);
  const B* b = static_cast<const B*>(b_data);
  int64_t i = count - count % kLanes<Value>;
  if (i > 0 && !add_vectors<Value>(a, b, i, tolerance, grid, positions, record)) {
    i = 0;
  }
  for (; i < count; ++i) {
    record.add(widen<Value>(a[i]), widen<Value>(b[i]), positions.at(i), tolerance, grid);
  }
}
