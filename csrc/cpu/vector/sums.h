// The sums of compare. Values whose squares would overflow or underflow, such as the fill of an
// attention mask, are first multiplied by a power of two.
#pragma once

// Within these limits a sum has lost nothing that matters, and no bound has overflowed.
template <class T>
inline constexpr double kLeastSum = std::is_same_v<T, float> ? 0x1p-90 : 0x1p-800;
template <class T>
inline constexpr double kGreatestSum = std::is_same_v<T, float> ? 0x1p120 : 0x1p800;

// Values are multiplied by 2^-exponent. A sum beyond either limit is well within both at the next
// size. Doubles are scaled as in core/sum.h.
template <class T>
constexpr int exponent_for(Size size) {
  constexpr int kTiny = std::is_same_v<T, float> ? -100 : -700;
  constexpr int kHuge = std::is_same_v<T, float> ? 80 : 700;
  return size == Size::kTiny ? kTiny : size == Size::kHuge ? kHuge : 0;
}

template <class T>
[[gnu::always_inline]] inline T factor_for(Size size) {
  constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  return bit_cast<T>(static_cast<Bits<T>>(kBias - exponent_for<T>(size))
                     << (std::numeric_limits<T>::digits - 1));
}

// The true sum, from that of products of scaled values. A record's sums of floats have no exponent.
template <class T>
[[gnu::always_inline]] inline Sum unscaled(double sum, Size left, Size right) {
  if constexpr (std::is_same_v<T, float>) {
    return {sum / factor_for<T>(left) / factor_for<T>(right), 0};
  } else {
    return {sum, exponent_for<T>(left) + exponent_for<T>(right)};
  }
}

// The size to try next, given the sum of squares at this one; the same size if that sum will do.
// Any small sum will do once the sum so far dwarfs what can underflow.
template <class T>
Size next_size(Size size, double squares, Sum so_far) {
  if (!(squares < kGreatestSum<T>)) {
    return size == Size::kTiny ? Size::kModerate : Size::kHuge;
  }
  if (squares >= kLeastSum<T> || size == Size::kTiny ||
      so_far / unscaled<T>(1, size, size) >= kLeastSum<T>) {
    return size;
  }
  return size == Size::kHuge ? Size::kModerate : Size::kTiny;
}

// Floats are summed in float for a short run, and then added to a double.
template <class T, bool kScaled>
struct SumLanes {
  // Beside huge values the scaled squares of ordinary ones are subnormal, and some processors take
  // a hundred cycles for a subnormal result. So a run starts from a normal number.
  static constexpr T kStart = kScaled ? 0x1p-120 : 0;

  Vector<T> run = splat(kStart);
  Doubles total{};

  [[gnu::always_inline]] void add(Vector<T> x, Vector<T> y) {
    if constexpr (std::is_same_v<T, double>) {
      total = multiply_add(x, y, total);
    } else {
      run = multiply_add(x, y, run);
    }
  }

  [[gnu::always_inline]] void end_run() {
    if constexpr (std::is_same_v<T, float>) {
      total += to_doubles<0>(run) + to_doubles<1>(run) - 2.0 * kStart;
      run = splat(kStart);
    }
  }
};
