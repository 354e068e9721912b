// The greatest distance in steps of a lattice, as core/ulp.h defines it.
#pragma once

// The greatest distance between floats of one format.
template <class Unsigned>
struct UlpLanes {
  using Lanes = Vector<Unsigned>;
  using Signed = Vector<std::make_signed_t<Unsigned>>;
  static constexpr Unsigned kMagnitude = static_cast<Unsigned>(~Unsigned{0}) >> 1;

  Lanes most{};

  // Given the values, for their signs, and their ordinals.
  [[gnu::always_inline]] void add(Lanes a, Lanes b, Lanes a_steps, Lanes b_steps) {
    note((Signed)(a ^ b) < 0 ? a_steps + b_steps : apart(a_steps, b_steps));
  }

  // Where the ordinals are the bits below the sign.
  [[gnu::always_inline]] void add_bits(Lanes a, Lanes b) {
    note((Signed)(a ^ b) < 0 ? (a + b) ^ static_cast<Unsigned>(~kMagnitude) : apart(a, b));
  }

  [[gnu::always_inline]] uint64_t greatest() const { return largest_lane<Unsigned>(most); }

 private:
  [[gnu::always_inline]] void note(Lanes distance) { most = distance > most ? distance : most; }

  // AVX2 has no minimum of 64-bit lanes.
  [[gnu::always_inline]] static Lanes apart(Lanes x, Lanes y) {
    if constexpr (sizeof(Unsigned) == 8) {
      return (Signed)(x - y) < 0 ? y - x : x - y;
    } else {
      return x - y < y - x ? x - y : y - x;
    }
  }
};

template <class T>
inline constexpr bool kHasNearestHalves = requires(Vector<T> x) {
  nearest_halves(x, x);
};

// A float beside a float16 is best rounded to one, where the processor can do that.
template <class Row>
inline constexpr bool kCanRoundToHalves = kHasNearestHalves<typename Row::T> &&
                                          (std::is_same_v<typename Row::A, Half> !=
                                           std::is_same_v<typename Row::B, Half>);

// A register of float16, given the stored elements and their values.
template <class Stored, class Lanes>
[[gnu::always_inline]] inline Vector<uint16_t> half_bits(const Stored* stored,
                                                         const Lanes (&values)[2]) {
  if constexpr (std::is_same_v<Stored, Half>) {
    return read_register<uint16_t>(stored);
  } else {
    return (Vector<uint16_t>)nearest_halves(values[0], values[1]);
  }
}

// Whether floats beside finite halves are at most 2^16, for which the bits of infinity are the
// right ordinal. The greatest half is 32 less.
[[gnu::always_inline]] inline bool do_values_fit_halves(double max_error, double squares) {
  return max_error <= 32 || squares <= 0x1p32;
}

// What a greatest distance is known to lie between.
struct UlpRange {
  uint64_t least = 0, most = ~uint64_t{0};
};

// Rounding each value to the lattice would cost as much as all the rest of a scan. One operand lies
// on the lattice, so it is enough to measure in floats, in fractions of a step, and round the
// greatest distance. That leaves a doubt only where the distance ends in half a step.
template <class T>
class QuickUlp {
 public:
  [[gnu::always_inline]] explicit QuickUlp(const Lattice& lattice)
      : min_normal_(splat(static_cast<float>(lattice.min_normal))),
        shift_(lattice.shift - (std::is_same_v<T, double> ? 52 - 23 : 0)),
        has_float_range_(to_bits(lattice.min_normal) == to_bits(0x1p-126)),
        holds_an_operand_(lattice.holds_an_operand) {}

  [[gnu::always_inline]] void add_parts(Floats a, Floats b) {
    if (has_float_range_) {
      floats_.add_bits((Words)a, (Words)b);
    } else {
      floats_.add((Words)a, (Words)b, ordinals(a), ordinals(b));
    }
  }

  // Two registers of each operand.
  template <class Lanes>
  [[gnu::always_inline]] void add(const Lanes (&a)[2], const Lanes (&b)[2]) {
    if constexpr (std::is_same_v<Lanes, ComplexLanes>) {
      add<Doubles>({a[0].real, a[1].real}, {b[0].real, b[1].real});
      add<Doubles>({a[0].imag, a[1].imag}, {b[0].imag, b[1].imag});
    } else if constexpr (std::is_same_v<Lanes, IntegerLanes>) {
      add<Doubles>({a[0].high + a[0].low, a[1].high + a[1].low},
                   {b[0].high + b[0].low, b[1].high + b[1].low});
    } else if constexpr (std::is_same_v<T, float>) {
      add_parts(a[0], b[0]);
      add_parts(a[1], b[1]);
    } else if (is_lattice_of_doubles()) {
      doubles_.add_bits((Vector<uint64_t>)a[0], (Vector<uint64_t>)b[0]);
      doubles_.add_bits((Vector<uint64_t>)a[1], (Vector<uint64_t>)b[1]);
    } else {
      add_parts(to_floats(a[0], a[1]), to_floats(b[0], b[1]));
    }
  }

  [[gnu::always_inline]] UlpRange range(bool do_values_fit_floats) const {
    if (is_lattice_of_doubles()) {
      return {doubles_.greatest(), doubles_.greatest()};
    }
    if (!holds_an_operand_ || !do_values_fit_floats) {
      return {};
    }
    const uint64_t half = uint64_t{1} << shift_ >> 1;
    const uint64_t raised = floats_.greatest() + half;
    return {(raised - (half > 0 ? 1 : 0)) >> shift_, raised >> shift_};
  }

 private:
  using Words = Vector<uint32_t>;

  [[gnu::always_inline]] bool is_lattice_of_doubles() const {
    return std::is_same_v<T, double> && shift_ < 0;
  }

  // In units of 2^-shift steps.
  [[gnu::always_inline]] Words ordinals(Floats x) const {
    return (Words)(vmin(vabs(x), min_normal_) + min_normal_) + (Words)vmax(vabs(x), min_normal_) -
           ((Words)min_normal_ + (Words)min_normal_);
  }

  const Floats min_normal_;
  const int shift_;  // mantissa bits of a float that the lattice lacks
  const bool has_float_range_, holds_an_operand_;
  UlpLanes<uint32_t> floats_;
  UlpLanes<uint64_t> doubles_;
};

// Mirrors core/ulp.h, for a lattice that is not plain.
template <class T>
struct RoundedUlp {
  using Lanes = Vector<Bits<T>>;

  const Vector<T> min_normal, rounder;
  const int shift;
  UlpLanes<Bits<T>> distances;

  [[gnu::always_inline]] explicit RoundedUlp(const Lattice& lattice)
      : min_normal(splat(static_cast<T>(lattice.min_normal))),
        rounder(splat(static_cast<T>(lattice.subnormal_rounder))),
        shift(lattice.shift) {}

  [[gnu::always_inline]] Lanes ordinals(Vector<T> x) const {
    const Lanes below = (Lanes)(vmin(vabs(x), min_normal) + rounder) - (Lanes)rounder;
    const Lanes above = (Lanes)vmax(vabs(x), min_normal) - (Lanes)min_normal;
    const Bits<T> almost_half = (Bits<T>{1} << (shift - 1)) - 1;
    const Lanes odd = (below + (above >> shift)) & 1;
    return below + ((above + almost_half + odd) >> shift);
  }

  [[gnu::always_inline]] void add_parts(Vector<T> a, Vector<T> b) {
    distances.add((Lanes)a, (Lanes)b, ordinals(a), ordinals(b));
  }
};

// Among the finite pairs.
template <class Row>
uint64_t greatest_ulp(const Batch& batch, const Lattice& lattice) {
  using Value = typename Row::Value;
  RoundedUlp<Real<Value>> ulp(lattice);
  for (int64_t r = 0; r < batch.rows; ++r) {
    const Row row(batch, r);
    for (int64_t start = 0; start < row.count && !row.is_left_out(); start += kLanes<Value>) {
      const int64_t i = smaller(start, row.count - kLanes<Value>);
      const auto a = load<Value>(row.a + i);
      const auto b = load<Value>(row.b + i);
      const auto finite = finite_lanes<Value>(a) & finite_lanes<Value>(b);
      add_each_part(zero_unless<Value>(finite, a), zero_unless<Value>(finite, b), ulp);
    }
  }
  return ulp.distances.greatest();
}
