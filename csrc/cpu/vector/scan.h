// One pass over a tile that finds its counts, sums and greatest error.
#pragma once

// Counts the misses and watches the maxima under any tolerance. LineWatch is its cheaper peer.
template <class T>
class RuleWatch {
 public:
  [[gnu::always_inline]] RuleWatch(const Batch& /*batch*/, const Tolerance& tolerance,
                                   const Record& so_far)
      : tolerance_(tolerance),
        required_atol_(splat(static_cast<T>(so_far.required_atol))),
        ratios_(so_far) {}

  [[gnu::always_inline]] void add(const GapLanes<T>& gap, Vector<T> atol) {
    const Vector<T> limit = tolerance_.bound(gap.scale, atol);
    misses_ -= gap.error > limit;
    // Only the signs count.
    beyond_required_ |= (Mask<T>)(tolerance_.bound(gap.scale, required_atol_) - gap.error);
    ratios_.add(gap, limit);
  }

  [[gnu::always_inline]] int64_t misses() const {
    return lane_total<std::make_signed_t<Bits<T>>>(misses_);
  }

  [[gnu::always_inline]] static bool may_miss_more() { return false; }

  [[gnu::always_inline]] bool needs_more_atol() const {
    return lane_bits((Vector<T>)beyond_required_) != 0;
  }

  [[gnu::always_inline]] bool ratio_may_rise() const { return ratios_.may_rise(); }

 private:
  const ToleranceLanes<T> tolerance_;
  const Vector<T> required_atol_;
  RatioWatch<T> ratios_;
  Mask<T> misses_{}, beyond_required_{};
};

// Only with kCareful are the factors applied.
template <class Value, bool kCareful, class Watch>
struct Totals {
  using T = Real<Value>;

  const bool equal_nan, symmetric;
  const Vector<T> error_factor, a_factor, b_factor;
  Watch watch;
  Vector<T> max_error{};
  Mask<T> nonfinite_misses{}, inexact{};
  Vector<int16_t> packed_nonfinite_misses{};
  SumLanes<T, kCareful> error_squares{}, a_squares{}, b_squares{}, products{};

  // Counts the pairs that are not finite, and makes them zeros, which add to nothing.
  template <class Lanes>
  [[gnu::always_inline]] void drop_nonfinite(Lanes& a, Lanes& b) {
    const Mask<T> finite = finite_lanes<Value>(a) & finite_lanes<Value>(b);
    nonfinite_misses -= ~(finite | same_lanes<Value>(a, b, equal_nan));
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
    if (equal_nan) {
      same |= (x_size > kInfinityBits) & (y_size > kInfinityBits);
    }
    const auto nonfinite = size >= kInfinityBits;
    packed_nonfinite_misses += same - nonfinite;
    x &= ~nonfinite;
    y &= ~nonfinite;
  }

  template <class Lanes>
  [[gnu::always_inline]] void add(Lanes a, Lanes b, Vector<T> atol) {
    const GapLanes<T> gap = measure_lanes<Value>(a, b, symmetric);
    inexact |= gap.inexact;
    max_error = vmax(gap.error, max_error);
    watch.add(gap, atol);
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
  bool may_miss_more;  // than it has counted
};

// Only with kCareful does it follow the plan.
// Rows must be at least a step long. The caller checks from the sums that nothing overflowed or
// underflowed. Without kMayBeSymmetric the tolerance is not; with it, only kernels that have an
// atol for each pair still ask, which saves compiling them twice.
template <class Row, bool kCareful, bool kMayBeSymmetric, class Watch = RuleWatch<typename Row::T>>
[[gnu::noinline]] Scan scan(const Batch& batch, Tolerance tolerance, const Lattice& lattice,
                            const Record& so_far, ScanPlan plan) {
  using Value = typename Row::Value;
  using A = typename Row::A;
  using T = Real<Value>;
  using Count = std::make_signed_t<Bits<T>>;
  constexpr int64_t kWhole = kScanStep<Row>;
  constexpr bool kPacked = sizeof(A) == 2 && std::is_same_v<A, typename Row::B>;
  // It takes the half from memory, where a pair that is dropped has not been made zeros.
  constexpr bool kRoundsToHalves = !kCareful && kCanRoundToHalves<Row>;
  constexpr int64_t kParts = kWhole > kLanes<Value> ? 2 : 1;
  // Sixteen terms to a lane keep a float sum within 1e-6 at the very worst.
  constexpr int64_t kRun = 16 * kLanes<float>;
  const bool drops_nonfinite = kCareful && plan.drops_nonfinite;
  tolerance.symmetric = Row::kPerPair ? tolerance.symmetric : kMayBeSymmetric;
  Totals<Value, kCareful, Watch> totals{
      tolerance.equal_nan,          tolerance.symmetric,          splat(factor_for<T>(plan.errors)),
      splat(factor_for<T>(plan.a)), splat(factor_for<T>(plan.b)), Watch(batch, tolerance, so_far)};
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
      } else if constexpr (kRoundsToHalves) {
        packed_ulp.add_bits(half_bits(a, x), half_bits(b, y));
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
  UlpRange max_ulp;
  if constexpr (!kPacked && !kRoundsToHalves) {
    max_ulp = ulp.range(do_values_fit_floats);
  } else if (kPacked || do_values_fit_halves(max_error, larger(a_squares, b_squares))) {
    max_ulp = {packed_ulp.greatest(), packed_ulp.greatest()};
  }
  return {totals.watch.misses() + nonfinite_misses, nonfinite_misses, max_error, max_ulp,
          lane_total<double>(totals.error_squares.total), a_squares, b_squares,
          lane_total<double>(totals.products.total), lane_bits((Vector<T>)totals.inexact) != 0,
          // A bound that has overflowed says nothing of so great an error.
          totals.watch.needs_more_atol() || max_error > kLargest<T> / 2,
          totals.watch.ratio_may_rise(), totals.watch.may_miss_more()};
}
