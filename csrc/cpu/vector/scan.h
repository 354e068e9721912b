// One pass over a tile that finds its counts, maxima and sums.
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

  [[gnu::always_inline]] void add_bits(Lanes a, Lanes b) {
    add(a, b, a & kMagnitude, b & kMagnitude);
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
template <class Value, bool kCareful, bool kSymmetric>
struct Totals {
  using T = Real<Value>;

  const ToleranceLanes<T> tolerance, required;
  Vector<T> max_error{}, max_relative{}, max_used{};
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
  [[gnu::always_inline]] void add(Lanes a, Lanes b) {
    const GapLanes<T> gap = measure_lanes<Value>(a, b, kSymmetric);
    const Vector<T> relative = tolerance.rtol * gap.scale;
    const Vector<T> limit = tolerance.with_atol(relative, kSymmetric);
    inexact |= gap.inexact;
    misses -= gap.error > limit;
    beyond_required |= gap.error > required.with_atol(relative, kSymmetric);
    max_error = vmax(gap.error, max_error);
    // vmax drops the NaN of 0 / 0.
    max_relative = vmax(gap.error / gap.scale, max_relative);
    max_used = vmax(gap.error / limit, max_used);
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
  Record record;  // all but worst_index and required_atol
  bool has_inexact_lanes;
  bool needs_more_atol;
};

// A scan takes whole registers of the narrower operand.
template <class Value, class A>
inline constexpr int64_t kScanStep = kLanes<Value>*(sizeof(A) == 2 ? 2 : 1);

// The caller checks from the sums that nothing overflowed or underflowed.
template <class Value, bool kCareful, bool kSymmetric, class A, class B>
[[gnu::noinline]] Scan scan(const A* a, const B* b, int64_t count, Tolerance tolerance,
                            const Lattice& lattice, double required_atol) {
  using T = Real<Value>;
  using Count = std::make_signed_t<Bits<T>>;
  constexpr bool kPacked = !kCareful && sizeof(A) == 2 && std::is_same_v<A, B>;
  // Sixteen terms to a lane keep a float sum within 1e-6 at the very worst.
  constexpr int64_t kRun = 16 * kLanes<Value>;
  const ToleranceLanes<T> given(tolerance);
  tolerance.atol = required_atol;
  Totals<Value, kCareful, kSymmetric> totals{given, ToleranceLanes<T>(tolerance)};
  UlpOnLattice<T> ulp(lattice);
  UlpLanes<uint16_t> packed_ulp;

  for (int64_t start = 0; start < count; start += kRun) {
    const int64_t end = smaller(start + kRun, count);
    for (int64_t i = start; i < end; i += kPacked ? kScanStep<Value, A> : kLanes<Value>) {
      prefetch_ahead(a + i, 1);
      prefetch_ahead(b + i, 1);
      if constexpr (kPacked) {
        const auto x = unpack(a + i);
        const auto y = unpack(b + i);
        totals.add(x.parts[0], y.parts[0]);
        totals.add(x.parts[1], y.parts[1]);
        packed_ulp.add_bits(read_register<uint16_t>(a + i), read_register<uint16_t>(b + i));
      } else {
        auto x = load<Value>(a + i);
        auto y = load<Value>(b + i);
        if constexpr (kCareful) {
          totals.drop_nonfinite(x, y);
        }
        totals.add(x, y);
        add_each_part(x, y, ulp);
      }
    }
    totals.end_run();
  }

  Record record = Record::empty();
  record.nonfinite_mismatches = lane_total<Count>(totals.nonfinite_misses);
  record.mismatches = lane_total<Count>(totals.misses) + record.nonfinite_mismatches;
  record.max_ulp = kPacked ? largest_lane<uint16_t>(packed_ulp.most) : ulp.result();
  record.tolerance_used = largest_lane<T>(totals.max_used);
  record.max_abs_error = largest_lane<T>(totals.max_error);
  record.max_rel_error = largest_lane<T>(totals.max_relative);
  record.error_squares.value = lane_total<double>(totals.error_squares.total);
  record.a_squares.value = lane_total<double>(totals.a_squares.total);
  record.b_squares.value = lane_total<double>(totals.b_squares.total);
  record.products.value = lane_total<double>(totals.products.total);
  return {record, lane_bits((Vector<T>)totals.inexact) != 0,
          lane_bits((Vector<T>)totals.beyond_required) != 0};
}
