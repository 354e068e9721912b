// One pass over a tile that finds its counts, sums and greatest error.
#pragma once

// Only with kCareful are the factors applied.
template <class Value, bool kCareful>
struct Totals {
  using T = Real<Value>;

  const ToleranceLanes<T> tolerance;
  const Vector<T> required_atol;
  const Vector<T> error_factor, a_factor, b_factor;
  RatioWatch<T> watch;
  Vector<T> max_error{};
  Mask<T> misses{}, nonfinite_misses{}, beyond_required{}, inexact{};
  Vector<int16_t> packed_nonfinite_misses{};
  SumLanes<T, kCareful> error_squares{}, a_squares{}, b_squares{}, products{};

  // Counts the pairs that are not finite, and makes them zeros, which add to nothing.
  template <class Lanes>
  [[gnu::always_inline]] void drop_nonfinite(Lanes& a, Lanes& b) {
    const Mask<T> finite = finite_lanes<Value>(a) & finite_lanes<Value>(b);
    nonfinite_misses -= ~(finite | same_lanes<Value>(a, b, tolerance.equal_nan));
    a = zero_unless<Value>(finite, a);
    b = zero_unless<Value>(finite, b);
  }

  // The same on a register of 16-bit elements as they are stored, which takes half the work.
  template <class Stored>
  [[gnu::always_inline]] void drop_packed_nonfinite(Vector<int16_t>& x, Vector<int16_t>& y) {
    constexpr int16_t kInfinityBits = std::is_same_v<Stored, Half> ? 0x7c00 : 0x7f80;
    const auto x_size = x & INT16_MAX;
    const auto y_size = y & INT16_MAX;
    const auto size = x_size > y_size ? x_size : y_size;
    auto same = (x == y) & (size == kInfinityBits);
    if (tolerance.equal_nan) {
      same |= (x_size > kInfinityBits) & (y_size > kInfinityBits);
    }
    const auto nonfinite = size >= kInfinityBits;
    packed_nonfinite_misses += same - nonfinite;
    x &= ~nonfinite;
    y &= ~nonfinite;
  }

  template <class Lanes>
  [[gnu::always_inline]] void add(Lanes a, Lanes b, Vector<T> atol) {
    const GapLanes<T> gap = measure_lanes<Value>(a, b, tolerance.symmetric);
    const Vector<T> limit = tolerance.bound(gap.scale, atol);
    inexact |= gap.inexact;
    misses -= gap.error > limit;
    // Only the signs count.
    beyond_required |= (Mask<T>)(tolerance.bound(gap.scale, required_atol) - gap.error);
    max_error = vmax(gap.error, max_error);
    watch.add(gap, limit);
    const Vector<T> error = scaled(gap.error, error_factor);
    error_squares.add(error, error);
    add_each_part(a, b, *this);
  }

  [[gnu::always_inline]] void add_parts(Vector<T> a, Vector<T> b) {
    a = scaled(a, a_factor);
    b = scaled(b, b_factor);
    a_squares.add(a, a);
    b_squares.add(b, b);
    products.add(a, b);
  }

  [[gnu::always_inline]] void end_run() {
    error_squares.end_run();
    a_squares.end_run();
    b_squares.end_run();
    products.end_run();
  }

  [[gnu::always_inline]] static Vector<T> scaled(Vector<T> x, Vector<T> factor) {
    return kCareful ? x * factor : x;
  }
};

struct Scan {
  int64_t mismatches, nonfinite_mismatches;
  double max_abs_error;
  UlpRange max_ulp;
  double error_squares, a_squares, b_squares, products;  // of the scaled values
  bool has_inexact_lanes;
  bool needs_more_atol;
  bool ratio_may_rise;
};

// Only with kCareful does it follow the plan.
// Rows must be at least a step long. The caller checks from the sums that nothing overflowed or
// underflowed. Without kMayBeSymmetric the tolerance is not; with it, only kernels that have an
// atol for each pair still ask, which saves compiling them twice.
template <class Row, bool kCareful, bool kMayBeSymmetric>
[[gnu::noinline]] Scan scan(const Batch& batch, Tolerance tolerance, const Lattice& lattice,
                            const Record& so_far, ScanPlan plan) {
  using Value = typename Row::Value;
  using A = typename Row::A;
  using T = Real<Value>;
  using Count = std::make_signed_t<Bits<T>>;
  constexpr int64_t kWhole = kScanStep<Row>;
  constexpr bool kPacked = sizeof(A) == 2 && std::is_same_v<A, typename Row::B>;
  constexpr int64_t kParts = kPacked || std::is_same_v<T, double> ? 2 : 1;
  // Sixteen terms to a lane keep a float sum within 1e-6 at the very worst.
  constexpr int64_t kRun = 16 * kLanes<float>;
  const bool drops_nonfinite = kCareful && plan.drops_nonfinite;
  tolerance.symmetric = Row::kPerPair ? tolerance.symmetric : kMayBeSymmetric;
  Totals<Value, kCareful> totals{
      ToleranceLanes<T>(tolerance),      splat(static_cast<T>(so_far.required_atol)),
      splat(factor_for<T>(plan.errors)), splat(factor_for<T>(plan.a)),
      splat(factor_for<T>(plan.b)),      RatioWatch<T>(so_far)};
  QuickUlp<T> ulp(lattice);
  UlpLanes<uint16_t> packed_ulp;
  A last_a[kWhole];
  typename Row::B last_b[kWhole];

  int64_t in_run = 0;
  for (Pieces<Row> pieces{.batch = batch}; pieces.advance(kRun, last_a, last_b);) {
    const Row& row = pieces.rest;
    if ((in_run += pieces.length) > kRun) {
      totals.end_run();
      in_run = pieces.length;
    }
    for (int64_t i = 0; i < pieces.length; i += kParts * kLanes<Value>) {
      row.prefetch(i, kParts * kLanes<Value>);
      const A* a = row.a + i;
      const typename Row::B* b = row.b + i;
      A kept_a[kWhole];
      A kept_b[kWhole];
      if constexpr (kPacked && kCareful) {
        auto packed_a = read_register<int16_t>(a);
        auto packed_b = read_register<int16_t>(b);
        if (drops_nonfinite) {
          totals.template drop_packed_nonfinite<A>(packed_a, packed_b);
        }
        a = static_cast<const A*>(memcpy(kept_a, &packed_a, sizeof(kept_a)));
        b = static_cast<const A*>(memcpy(kept_b, &packed_b, sizeof(kept_b)));
      }
      decltype(load<Value>(a)) x[kParts];
      decltype(load<Value>(b)) y[kParts];
#pragma GCC unroll 2
      for (int64_t part = 0; part < kParts; ++part) {
        if constexpr (kPacked && !Row::kPerPair) {
          // Cheaper than loading in order, which only matters beside an atol for each pair.
          x[part] = unpack(a).parts[part];
          y[part] = unpack(b).parts[part];
        } else {
          x[part] = load<Value>(a + part * kLanes<Value>);
          y[part] = load<Value>(b + part * kLanes<Value>);
        }
        if (!kPacked && drops_nonfinite) {
          totals.drop_nonfinite(x[part], y[part]);
        }
        totals.add(x[part], y[part], row.atol_lanes(i + part * kLanes<Value>));
      }
      if constexpr (kPacked) {
        packed_ulp.add_bits(read_register<uint16_t>(a), read_register<uint16_t>(b));
      } else if constexpr (kParts == 1) {
        ulp.add_parts(x[0], y[0]);
      } else {
        ulp.add(x, y);
      }
    }
  }
  totals.end_run();

  const int64_t nonfinite_misses = lane_total<Count>(totals.nonfinite_misses) +
                                   lane_total<int16_t>(totals.packed_nonfinite_misses);
  const T max_error = largest_lane<T>(totals.max_error);
  const double a_squares = lane_total<double>(totals.a_squares.total);
  const double b_squares = lane_total<double>(totals.b_squares.total);
  const bool do_values_fit_floats =
      std::is_same_v<T, float> ||
      (plan.a != Size::kHuge && plan.b != Size::kHuge && a_squares + b_squares < 0x1p250);
  return {lane_total<Count>(totals.misses) + nonfinite_misses, nonfinite_misses, max_error,
          kPacked ? UlpRange{packed_ulp.greatest(), packed_ulp.greatest()}
                  : ulp.range(do_values_fit_floats),
          lane_total<double>(totals.error_squares.total), a_squares, b_squares,
          lane_total<double>(totals.products.total), lane_bits((Vector<T>)totals.inexact) != 0,
          // A bound that has overflowed says nothing of so great an error.
          lane_bits((Vector<T>)totals.beyond_required) != 0 || max_error > kLargest<T> / 2,
          totals.watch.may_rise()};
}
