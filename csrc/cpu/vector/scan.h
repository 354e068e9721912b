// One pass over a tile that finds its counts, sums and greatest error.
#pragma once

// Calls `totals.add_parts` with each pair of real parts.
template <class Lanes, class Totals>
[[gnu::always_inline]] inline void add_each_part(Lanes a, Lanes b, Totals& totals) {
  if constexpr (std::is_same_v<Lanes, ComplexLanes>) {
    totals.add_parts(a.real, b.real);
    totals.add_parts(a.imag, b.imag);
  } else if constexpr (std::is_same_v<Lanes, IntegerLanes>) {
    totals.add_parts(a.high + a.low, b.high + b.low);
  } else {
    totals.add_parts(a, b);
  }
}

// The greatest distance between floats of one format, given their signs and ordinals.
template <class Unsigned>
struct UlpLanes {
  using Lanes = Vector<Unsigned>;
  using Signed = Vector<std::make_signed_t<Unsigned>>;
  static constexpr Unsigned kMagnitude = static_cast<Unsigned>(~Unsigned{0}) >> 1;

  Lanes most{};

  [[gnu::always_inline]] void add(Lanes a, Lanes b, Lanes a_steps, Lanes b_steps) {
    const Lanes opposite = (Lanes)((Signed)(a ^ b) < 0);
    const Lanes low = a_steps < b_steps ? a_steps : b_steps;
    const Lanes distance = a_steps + b_steps - ((low + low) & ~opposite);
    most = distance > most ? distance : most;
  }

  // Where the ordinals are the bits below the sign.
  [[gnu::always_inline]] void add_bits(Lanes a, Lanes b) {
    const Signed difference = (Signed)(a - b);
    const Lanes alike = (Lanes)difference;
    const Lanes distance = (Signed)(a ^ b) < 0 ? (a + b) ^ static_cast<Unsigned>(~kMagnitude)
                                               : (difference < 0 ? -alike : alike);
    most = distance > most ? distance : most;
  }
};

// Mirrors core/ulp.h, but leaves a plain lattice's shift to the end.
template <class T>
struct UlpOnLattice {
  using Lanes = Vector<Bits<T>>;

  const Vector<T> min_normal, rounder;
  const int shift;
  const bool is_plain;
  UlpLanes<Bits<T>> distances;

  explicit UlpOnLattice(const Lattice& lattice)
      : min_normal(splat(static_cast<T>(lattice.min_normal))),
        rounder(splat(static_cast<T>(lattice.subnormal_rounder))),
        shift(lattice.shift),
        is_plain(lattice.is_plain) {}

  [[gnu::always_inline]] Lanes ordinals(Vector<T> x) const {
    const Lanes below = (Lanes)(vmin(vabs(x), min_normal) + rounder) - (Lanes)rounder;
    const Lanes above = (Lanes)vmax(vabs(x), min_normal) - (Lanes)min_normal;
    const Bits<T> almost_half = (Bits<T>{1} << (shift - 1)) - 1;
    const Lanes odd = (below + (above >> shift)) & 1;
    return below + ((above + almost_half + odd) >> shift);
  }

  [[gnu::always_inline]] void add_parts(Vector<T> a, Vector<T> b) {
    if (is_plain) {
      distances.add_bits((Lanes)a, (Lanes)b);
    } else {
      distances.add((Lanes)a, (Lanes)b, ordinals(a), ordinals(b));
    }
  }

  uint64_t result() const {
    return largest_lane<Bits<T>>(distances.most) >> (is_plain ? shift : 0);
  }
};

// Floats are summed in float for a short run, unless kWide, and then added to a double.
template <class T, bool kWide>
struct SumLanes {
  Vector<T> run{};
  Doubles total{};

  [[gnu::always_inline]] void add(Vector<T> x, Vector<T> y) {
    if constexpr (std::is_same_v<T, double>) {
      total = multiply_add(x, y, total);
    } else if constexpr (kWide) {
      total = multiply_add(to_doubles<0>(x), to_doubles<0>(y), total);
      total = multiply_add(to_doubles<1>(x), to_doubles<1>(y), total);
    } else {
      run = multiply_add(x, y, run);
    }
  }

  [[gnu::always_inline]] void end_run() {
    if constexpr (std::is_same_v<T, float> && !kWide) {
      total += to_doubles<0>(run) + to_doubles<1>(run);
      run = Floats{};
    }
  }
};

// With kCareful, pairs that are not finite are counted and then treated as zeros.
template <class Value, bool kCareful>
struct Totals {
  using T = Real<Value>;

  const ToleranceLanes<T> tolerance;
  const Vector<T> required_atol;
  RatioWatch<T> watch;
  Vector<T> max_error{};
  Mask<T> misses{}, nonfinite_misses{}, beyond_required{}, inexact{};
  SumLanes<T, kCareful> error_squares{}, a_squares{}, b_squares{}, products{};

  template <class Lanes>
  [[gnu::always_inline]] void drop_nonfinite(Lanes& a, Lanes& b) {
    const Mask<T> finite = finite_lanes<Value>(a) & finite_lanes<Value>(b);
    nonfinite_misses -= ~(finite | same_lanes<Value>(a, b, tolerance.equal_nan));
    a = zero_unless<Value>(finite, a);
    b = zero_unless<Value>(finite, b);
  }

  template <class Lanes>
  [[gnu::always_inline]] void add(Lanes a, Lanes b, Vector<T> atol) {
    const GapLanes<T> gap = measure_lanes<Value>(a, b, tolerance.symmetric);
    const Vector<T> limit = tolerance.bound(gap.scale, atol);
    inexact |= gap.inexact;
    if constexpr (kCareful) {
      // An infinite rtol times 0 leaves atol, and the rule does not round it then.
      inexact |= (tolerance.rtol == kInfinity<T>)&(gap.scale == 0) & (gap.error > 0);
    }
    misses = gap.error > limit ? misses + 1 : misses;
    beyond_required |= kCareful ? tolerance.may_exceed(gap, required_atol)
                                : gap.error > tolerance.bound(gap.scale, required_atol);
    max_error = vmax(gap.error, max_error);
    watch.add(gap, limit);
    error_squares.add(gap.error, gap.error);
    add_each_part(a, b, *this);
  }

  [[gnu::always_inline]] void add_parts(Vector<T> a, Vector<T> b) {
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
};

struct Scan {
  Record record;  // all but the ratios, worst_index and required_atol
  bool has_inexact_lanes;
  bool needs_more_atol;
  bool ratio_may_rise;
};

// Rows must be at least a step long. The caller checks from the sums that nothing overflowed or
// underflowed. Without kMayBeSymmetric the tolerance is not; with it, only kernels that have an
// atol for each pair still ask, which saves compiling them twice.
template <class Row, bool kCareful, bool kMayBeSymmetric>
[[gnu::noinline]] Scan scan(const Batch& batch, Tolerance tolerance, const Lattice& lattice,
                            const Record& so_far) {
  using Value = typename Row::Value;
  using A = typename Row::A;
  using T = Real<Value>;
  using Count = std::make_signed_t<Bits<T>>;
  constexpr int64_t kWhole = kScanStep<Row>;
  constexpr bool kPacked =
      !kCareful && !Row::kPerPair && sizeof(A) == 2 && std::is_same_v<A, typename Row::B>;
  // Sixteen terms to a lane keep a float sum within 1e-6 at the very worst.
  constexpr int64_t kRun = 16 * kLanes<Value>;
  tolerance.symmetric = Row::kPerPair ? tolerance.symmetric : kMayBeSymmetric;
  Totals<Value, kCareful> totals{ToleranceLanes<T>(tolerance),
                                 splat(static_cast<T>(so_far.required_atol)),
                                 RatioWatch<T>(so_far)};
  UlpOnLattice<T> ulp(lattice);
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
    for (int64_t i = 0; i < pieces.length; i += kPacked ? kWhole : kLanes<Value>) {
      row.prefetch(i, 1);
      if constexpr (kPacked) {
        const auto x = unpack(row.a + i);
        const auto y = unpack(row.b + i);
        totals.add(x.parts[0], y.parts[0], row.shared_atol);
        totals.add(x.parts[1], y.parts[1], row.shared_atol);
        packed_ulp.add_bits(read_register<uint16_t>(row.a + i), read_register<uint16_t>(row.b + i));
      } else {
        auto x = row.values(row.a, i);
        auto y = row.values(row.b, i);
        if constexpr (kCareful) {
          totals.drop_nonfinite(x, y);
        }
        totals.add(x, y, row.bounding_atol(i));
        add_each_part(x, y, ulp);
      }
    }
  }
  totals.end_run();

  Record record = Record::empty();
  record.nonfinite_mismatches = lane_total<Count>(totals.nonfinite_misses);
  record.mismatches = lane_total<Count>(totals.misses) + record.nonfinite_mismatches;
  record.max_ulp = kPacked ? largest_lane<uint16_t>(packed_ulp.most) : ulp.result();
  record.max_abs_error = largest_lane<T>(totals.max_error);
  record.error_squares.value = lane_total<double>(totals.error_squares.total);
  record.a_squares.value = lane_total<double>(totals.a_squares.total);
  record.b_squares.value = lane_total<double>(totals.b_squares.total);
  record.products.value = lane_total<double>(totals.products.total);
  return {record, lane_bits((Vector<T>)totals.inexact) != 0,
          lane_bits((Vector<T>)totals.beyond_required) != 0, totals.watch.may_rise()};
}
