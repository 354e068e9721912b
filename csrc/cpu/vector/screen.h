// A quick proof that a whole tile is close, on the elements as they are stored. It never passes a
// pair that the rule fails, but may reject a close one: a tie, an infinity, a NaN.
#pragma once

// Passes an error below max(floor, addend + factor * |b|). That is strict so that infinities fail,
// and never more than the rule's bound.
template <class Value>
struct Screen {
  using T = Real<Value>;
  Vector<T> floor, addend, factor;

  Screen(const Tolerance& tolerance, bool integers) {
    // Clamped so that nothing overflows, and so that integers' errors are exact up to the floor.
    const double atol = smaller(tolerance.atol, integers ? 0x1p52 : 0x1p100);
    const double rtol = smaller(tolerance.rtol, 1.0);
    // The rule bounds integers in double; a float must stay below that whichever way it rounds.
    const double margin = integers && std::is_same_v<T, float> ? 1 - 0x1p-20 : 1;
    const T passing = static_cast<T>(integers ? std::floor(atol) : atol);
    floor = splat(bit_cast<T>(static_cast<Bits<T>>(to_bits(std::fabs(passing)) + 1)));
    addend = splat(static_cast<T>(tolerance.symmetric ? 0 : atol * margin));
    factor = splat(static_cast<T>(rtol * margin));
  }

  template <class Lanes>
  [[gnu::always_inline]] Mask<T> passes(Lanes a, Lanes b) const {
    const GapLanes<T> gap = measure_lanes<Value>(a, b, false);
    return gap.error < vmax(addend + factor * gap.scale, floor);
  }
};

// For complex64, on squares: two roots would cost more than all the rest. The square of a float
// neither overflows nor underflows a double, and atol^2 + (rtol |b|)^2 is at most the square of
// the two added up.
template <>
struct Screen<Complex> {
  Doubles floor, addend, factor;

  Screen(const Tolerance& tolerance, bool /*integers*/) {
    constexpr double kMargin = 1 - 0x1p-20;  // for every rounding, here and in the rule
    const double atol = smaller(tolerance.atol, 0x1p100) * kMargin;
    const double rtol = smaller(tolerance.rtol, 1.0) * kMargin;
    floor = splat(larger(atol * atol, 0x1p-300));  // only equal values are less apart than that
    addend = splat(tolerance.symmetric ? 0 : atol * atol);
    factor = splat(rtol * rtol);
  }

  [[gnu::always_inline]] Mask<double> passes(ComplexLanes a, ComplexLanes b) const {
    const Doubles real = a.real - b.real;
    const Doubles imag = a.imag - b.imag;
    const Doubles scale = b.real * b.real + b.imag * b.imag;
    return real * real + imag * imag < vmax(addend + factor * scale, floor);
  }
};

template <class Stored>
inline constexpr bool kCanScreen = requires(const Stored* from) {
  unpack(from);
};

// Takes a cache line of the narrower operand at a time.
template <class A, class B>
bool screen(const void* a_data, const void* b_data, int64_t count, const Tolerance& tolerance) {
  using Value =
      std::conditional_t<std::is_integral_v<A> && sizeof(A) <= 2, float, ArithmeticOf<A, B>>;
  using T = Real<Value>;
  static_assert(!std::is_same_v<A, Complex>, "the squares of complex128 can underflow");
  constexpr int64_t kLine = 64 / (sizeof(A) < sizeof(B) ? sizeof(A) : sizeof(B));
  const A* a = static_cast<const A*>(a_data);
  const B* b = static_cast<const B*>(b_data);
  const Screen<Value> test(tolerance, std::is_integral_v<A>);
  auto passed = ~Mask<T>{};
  if (count < kLine) {
    return false;
  }
  for (int64_t start = 0; start < count; start += kLine) {
    // The last line overlaps the one before it, so there is no tail.
    const int64_t i = smaller(start, count - kLine);
    prefetch_ahead(a + i, kLine);
    prefetch_ahead(b + i, kLine);
    if constexpr (std::is_same_v<A, B>) {
#pragma GCC unroll 4
      for (int64_t j = 0; j < kLine; j += kPerRegister<A>) {
        const auto x = unpack(a + i + j);
        const auto y = unpack(b + i + j);
#pragma GCC unroll 4
        for (int part = 0; part < x.kCount; ++part) {
          passed &= test.passes(x.parts[part], y.parts[part]);
        }
      }
    } else {
#pragma GCC unroll 8
      for (int64_t j = 0; j < kLine; j += kLanes<Value>) {
        passed &= test.passes(load<Value>(a + i + j), load<Value>(b + i + j));
      }
    }
  }
  return lane_bits((Vector<T>)passed) == kAllLanes<Value>;
}
