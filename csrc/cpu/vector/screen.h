// A quick proof that a whole tile is close, on the elements as they are stored. It never passes a
// pair that the rule fails, but may reject a close one: a tie, an infinity, a NaN.
#pragma once

// Passes an error below max(floor, addend + factor * |b|). That is strict so that infinities fail,
// and never more than the rule's bound.
//
// For complex64 every term is squared, since two roots would cost more than all the rest. A double
// holds the square of any float, and a sum of squares is at most the square of the sum.
template <class Value>
struct Screen {
  using T = Real<Value>;
  Vector<T> floor, addend, factor;

  [[gnu::always_inline]] Screen(const Tolerance& tolerance, double given_atol, bool integers) {
    // Clamped so that nothing overflows, and so that integers' errors are exact up to the floor.
    double atol = smaller(given_atol, integers ? 0x1p52 : 0x1p100);
    double rtol = smaller(tolerance.rtol, 1.0);
    if constexpr (kIsComplex<Value>) {
      constexpr double kMargin = 1 - 0x1p-19;  // for every rounding, here and in the rule
      atol *= atol * kMargin;
      rtol *= rtol * kMargin;
    }
    // The rule bounds integers in double; a float must stay below that whichever way it rounds.
    const double margin = integers && std::is_same_v<T, float> ? 1 - 0x1p-20 : 1;
    const Vector<T> passing = vabs(splat(static_cast<T>(integers ? std::floor(atol) : atol)));
    floor = (Vector<T>)((Mask<T>)passing + 1);
    addend = tolerance.symmetric ? Vector<T>{} : splat(static_cast<T>(atol * margin));
    factor = splat(static_cast<T>(rtol * margin));
  }

  template <class Lanes>
  [[gnu::always_inline]] Mask<T> passes(Lanes a, Lanes b) const {
    GapLanes<T> gap{};
    if constexpr (kIsComplex<Value>) {
      gap.error = modulus_squared(a.real - b.real, a.imag - b.imag, gap.inexact);
      gap.scale = modulus_squared(b.real, b.imag, gap.inexact);
    } else {
      gap = measure_lanes<Value>(a, b, false);
    }
    return gap.error < vmax(addend + factor * gap.scale, floor);
  }
};

template <class Stored>
inline constexpr bool kCanScreen = requires(const Stored* from) {
  unpack(from);
};

template <int64_t kCount, class Value, class A, class B>
[[gnu::always_inline]] inline Mask<Real<Value>> screen_line(const Screen<Value>& test, const A* a,
                                                            const B* b) {
  auto passed = ~Mask<Real<Value>>{};
  if constexpr (std::is_same_v<A, B>) {
#pragma GCC unroll 4
    for (int64_t j = 0; j < kCount; j += kPerRegister<A>) {
      const auto x = unpack(a + j);
      const auto y = unpack(b + j);
#pragma GCC unroll 4
      for (int part = 0; part < x.kCount; ++part) {
        passed &= test.passes(x.parts[part], y.parts[part]);
      }
    }
  } else {
#pragma GCC unroll 8
    for (int64_t j = 0; j < kCount; j += kLanes<Value>) {
      passed &= test.passes(load<Value>(a + j), load<Value>(b + j));
    }
  }
  return passed;
}

// Takes a cache line of the narrower operand at a time.
template <class A, class B>
bool screen(const Batch& batch, const Tolerance& tolerance) {
  using Value =
      std::conditional_t<std::is_integral_v<A> && sizeof(A) <= 2, float, ArithmeticOf<A, B>>;
  static_assert(!std::is_same_v<A, Complex>, "the squares of complex128 can underflow");
  constexpr int64_t kLine = 64 / (sizeof(A) < sizeof(B) ? sizeof(A) : sizeof(B));
  if (batch.columns < kLine) {
    return false;
  }
  auto passed = ~Mask<Real<Value>>{};
  for (int64_t r = 0; r < batch.rows; ++r) {
    const Row<Value, A, B, false> row(batch, r);
    if (row.is_left_out()) {
      row.pass_over();
      continue;
    }
    const Screen<Value> test(tolerance, *row.atols, std::is_integral_v<A>);
    for (int64_t start = 0; start < row.count; start += kLine) {
      // The last line overlaps the one before it, so there is no tail.
      const int64_t i = smaller(start, row.count - kLine);
      row.prefetch(i, kLine);
      passed &= screen_line<kLine>(test, row.a + i, row.b + i);
    }
  }
  return lane_bits((Vector<Real<Value>>)passed) == kAllLanes<Value>;
}
