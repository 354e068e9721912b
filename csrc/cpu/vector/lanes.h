// The arithmetic types as vectors, and the rule's ordinary case on them. Each step mirrors
// core/rule.h and rounds as it does.
#pragma once

template <class T>
struct VectorOf {
  using Type [[gnu::vector_size(sizeof(Floats))]] = T;
};

template <class T>
using Vector = typename VectorOf<T>::Type;

// All ones in the lanes where a comparison holds.
template <class T>
using Mask = Vector<std::make_signed_t<Bits<T>>>;

template <class Value>
inline constexpr int64_t kLanes = sizeof(Floats) / sizeof(Real<Value>);

template <class Value>
inline constexpr uint32_t kAllLanes = (1U << kLanes<Value>)-1;

struct IntegerLanes {
  Doubles high, low;
};

struct ComplexLanes {
  Doubles real, imag;
};

template <class T>
[[gnu::always_inline]] inline Vector<T> splat(T x) {
  return x - Vector<T>{};
}

template <class T>
[[gnu::always_inline]] inline Vector<T> read_register(const void* from) {
  Vector<T> lanes;
  memcpy(&lanes, from, sizeof(lanes));
  return lanes;
}

template <class Value, class Stored>
[[gnu::always_inline]] inline auto load(const Stored* from) {
  if constexpr (sizeof(Stored) == 2) {
    return load_floats(from);
  } else if constexpr (std::is_floating_point_v<Stored>) {
    return read_register<Stored>(from);
  } else {
    const auto* parts = reinterpret_cast<const double*>(from);
    Doubles even;
    Doubles odd;
    deinterleave(read_register<double>(parts), read_register<double>(parts + kLanes<double>), even,
                 odd);
    return std::conditional_t<kIsComplex<Value>, ComplexLanes, IntegerLanes>{even, odd};
  }
}

// Templates, so that an instruction set's own vabs is preferred where it has one.
template <class = void>
[[gnu::always_inline]] inline Floats vabs(Floats x) {
  return (Floats)((Mask<float>)x & INT32_MAX);
}

template <class = void>
[[gnu::always_inline]] inline Doubles vabs(Doubles x) {
  return (Doubles)((Mask<double>)x & INT64_MAX);
}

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

template <class T>
struct GapLanes {
  Vector<T> error, scale;
  Mask<T> inexact;  // lanes that only the scalar rule can measure
};

// Leaves squares that overflow to the caller, who sees an infinity.
[[gnu::always_inline]] inline Doubles modulus_squared(Doubles x, Doubles y, Mask<double>& inexact) {
  const Doubles square = x * x + y * y;
  inexact |= (square < kMinExactSquare) & ((x != 0) | (y != 0));
  return square;
}

template <class Value, class Lanes>
[[gnu::always_inline]] inline GapLanes<Real<Value>> measure_lanes(Lanes a, Lanes b,
                                                                  bool symmetric) {
  GapLanes<Real<Value>> gap{};
  if constexpr (kIsComplex<Value>) {
    gap.error = vsqrt(modulus_squared(a.real - b.real, a.imag - b.imag, gap.inexact));
    const Doubles square = modulus_squared(b.real, b.imag, gap.inexact);
    gap.scale =
        vsqrt(symmetric ? vmax(modulus_squared(a.real, a.imag, gap.inexact), square) : square);
    gap.inexact |= gap.scale == kInfinity<double>;
  } else if constexpr (std::is_same_v<Value, Integer>) {
    gap.error = vabs((a.high - b.high) + (a.low - b.low));
    gap.scale = symmetric ? vmax(vabs(a.high + a.low), vabs(b.high + b.low)) : vabs(b.high + b.low);
    gap.inexact = gap.error >= 0x1p53;
  } else {
    gap.error = vabs(a - b);
    gap.scale = symmetric ? vmax(vabs(a), vabs(b)) : vabs(b);
  }
  return gap;
}

// A tolerance but for its atol, which comes with the row.
template <class T>
struct ToleranceLanes {
  Vector<T> rtol;
  bool equal_nan, symmetric;

  [[gnu::always_inline]] explicit ToleranceLanes(const Tolerance& tolerance)
      : rtol(splat(static_cast<T>(tolerance.rtol))),
        equal_nan(tolerance.equal_nan),
        symmetric(tolerance.symmetric) {}

  [[gnu::always_inline]] Vector<T> bound(Vector<T> scale, Vector<T> atol) const {
    return symmetric ? vmax(rtol * scale, atol) : atol + rtol * scale;
  }

  // For any atol. A bound that has overflowed surely passes an error only up to half the range.
  [[gnu::always_inline]] Mask<T> may_exceed(const GapLanes<T>& gap, Vector<T> atol) const {
    const Vector<T> limit = bound(gap.scale, atol);
    return gap.error > (limit < kInfinity<T> ? limit : splat(kLargest<T> / 2));
  }
};

template <class Value, class Lanes>
[[gnu::always_inline]] inline Mask<Real<Value>> finite_lanes(Lanes x) {
  if constexpr (kIsComplex<Value>) {
    return finite_lanes<double>(x.real) & finite_lanes<double>(x.imag);
  } else if constexpr (std::is_same_v<Value, Integer>) {
    return ~Mask<double>{};
  } else {
    return vabs(x) < kInfinity<Value>;
  }
}

// The lanes that are close whatever the tolerances. It misses no pair with a NaN or an infinity.
template <class Value, class Lanes>
[[gnu::always_inline]] inline Mask<Real<Value>> same_lanes(Lanes a, Lanes b, bool equal_nan) {
  // NOLINTBEGIN(misc-redundant-expression): a NaN differs from itself
  if constexpr (kIsComplex<Value>) {
    const Mask<double> equal = (a.real == b.real) & (a.imag == b.imag);
    return equal_nan ? equal | (((a.real != a.real) | (a.imag != a.imag)) &
                                ((b.real != b.real) | (b.imag != b.imag)))
                     : equal;
  } else if constexpr (std::is_same_v<Value, Integer>) {
    return Mask<double>{};
  } else {
    return equal_nan ? (a == b) | ((a != a) & (b != b)) : a == b;
  }
  // NOLINTEND(misc-redundant-expression)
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

// In bytes. The longer distance suits the processors that have AVX-512, and slows AMD's Zen 3.
inline constexpr uintptr_t kPrefetchDistance = 32 * sizeof(Floats);

// Asks for the lines that a streaming loop will reach a little later. The hardware's own
// prefetcher stops at every page boundary.
template <class Stored>
[[gnu::always_inline]] inline void prefetch_ahead(const Stored* from, int64_t count,
                                                  uintptr_t lead = 0) {
  for (uintptr_t byte = 0; byte < count * sizeof(Stored); byte += 64) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(from) + lead + kPrefetchDistance + byte;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the address may lie beyond the operand
    __builtin_prefetch(reinterpret_cast<const void*>(address));
  }
}
