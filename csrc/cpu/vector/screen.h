// A quick proof that a whole tile is close, on the elements as they are stored. It never passes a
// pair that the rule fails, but may reject a close one: a tie, an infinity, a NaN.
#pragma once

// Passes an error below max(floor, addend + factor * |b|). That is strict so that infinities fail,
// and never more than the rule's bound.
//
// For complex64 every term is squared, since two roots would cost more than all the rest. A double
// holds the square of any float, and a sum of squares is at most the square of the sum.
template <class Value, bool kIntegers>
struct Screen {
  using T = Real<Value>;
  // For every rounding, here and in the rule. That bounds integers in double, and a float must stay
  // below it whichever way it rounds.
  static constexpr double kMargin = kIsComplex<Value>                       ? 1 - 0x1p-19
                                    : kIntegers && std::is_same_v<T, float> ? 1 - 0x1p-20
                                                                            : 1;

  const Vector<T> factor;
  const Mask<T> adds_atol;
  Vector<T> floor{}, addend{};

  [[gnu::always_inline]] explicit Screen(const Tolerance& tolerance)
      : factor(term(smaller(tolerance.rtol, 1.0))),
        adds_atol(tolerance.symmetric ? Mask<T>{} : ~Mask<T>{}) {}

  [[gnu::always_inline]] static Vector<T> term(double tolerance) {
    return splat(static_cast<T>((kIsComplex<Value> ? tolerance * tolerance : tolerance) * kMargin));
  }

  [[gnu::always_inline]] void set_atol(double given) {
    // Clamped so that nothing overflows, and so that integers' errors are exact up to the floor.
    const double atol = smaller(given, kIntegers ? 0x1p52 : 0x1p100);
    const Vector<T> passing = kIntegers ? splat(static_cast<T>(std::floor(atol))) : term(atol);
    floor = (Vector<T>)((Mask<T>)vabs(passing) + 1);
    addend = (Vector<T>)((Mask<T>)term(atol) & adds_atol);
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

template <int64_t kCount, class Value, bool kIntegers, class A, class B>
[[gnu::always_inline]] inline Mask<Real<Value>> screen_line(const Screen<Value, kIntegers>& test,
                                                            const A* a, const B* b) {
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
  Screen<Value, std::is_integral_v<A>> test(tolerance);
  Neighbours<A> neighbours(tolerance);
  auto passed = ~Mask<Real<Value>>{};
  for (int64_t r = 0; r < batch.rows; ++r) {
    const Row<Value, A, B, false> row(batch, r);
    if (row.is_left_out()) {
      row.pass_over();
      continue;
    }
    test.set_atol(row.atol);
    neighbours.set_atol(row.atol);
    for (int64_t start = 0; start < row.count; start += kLine) {
      // The last line overlaps the one before it, so there is no tail.
      const int64_t i = smaller(start, row.count - kLine);
      row.prefetch(i, kLine);
      if (!neighbours.pass_line(row.a + i, row.b + i)) {
        passed &= screen_line<kLine>(test, row.a + i, row.b + i);
      }
    }
  }
  return lane_bits((Vector<Real<Value>>)passed) == kAllLanes<Value>;
}
