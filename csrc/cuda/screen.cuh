// Verdicts without a branch, a division or, in lanes narrower than that, a double. A screen only
// answers what it can prove, and leaves all else to core/rule.h.
#pragma once

#include "core/rule.h"
#include "cuda/lanes.cuh"

namespace torchclose::cuda {

// Covers every rounding of a bracket and of the rule: together they stay under half of it.
inline constexpr float kMargin = 0x1p-20F;

// A number as a screen computed it, and a range that holds the rule's.
template <class T>
struct Bracket {
  T value, low, high;
};

template <class T>
__device__ __forceinline__ Bracket<T> exactly(T x) {
  return {x, x, x};
}

template <class Integral>
__device__ __forceinline__ auto absolute_difference(Integral x, Integral y) {
  using Unsigned = std::make_unsigned_t<Integral>;
  if constexpr (sizeof(Integral) == 4) {
    return distance_32(x, y);
  } else {
    return static_cast<Unsigned>(larger(x, y)) - static_cast<Unsigned>(smaller(x, y));
  }
}

template <class Integral>
__device__ __forceinline__ Bracket<float> distance(Integral x, Integral y) {
  const auto size = absolute_difference(x, y);
  return {float_below(size), float_below(size), float_above(size)};
}

__device__ __forceinline__ Bracket<float> rough_modulus(float x, float y) {
  constexpr float kUnderflow = 0x1p-60F;  // more than the root of all that the squares can lose
  const float root = rough_sqrt(std::fma(x, x, y * y));
  return {root, std::fmax(std::fma(root, 1 - kMargin, -kUnderflow), 0.0F),
          std::fma(root, 1 + kMargin, kUnderflow)};
}

template <class Lane>
__device__ __forceinline__ Bracket<Scalar<Lane>> size_of(Lane x) {
  if constexpr (kIsExact<Lane>) {
    return exactly(magnitude(x));
  } else if constexpr (kIsComplex<Lane>) {
    return rough_modulus(x.real, x.imag);
  } else if constexpr (std::is_integral_v<Lane>) {
    // Only bounds take a size from above, and their margin covers this rounding.
    return exactly(distance(x, Lane{}).low);
  } else {
    return exactly(std::fabs(x.value));
  }
}

template <class T>
struct Estimate {
  Bracket<T> error, scale;
};

// A tolerance, and the same in floats. The host converts it, since ptxas would repeat a conversion
// in every step to save a register, and a consumer card is slow at each.
struct ScreenTolerance {
  Tolerance exact;
  float rtol, atol, atol_below;
  bool suits_doubles, suits_floats;

  // No subnormal suits, so it does not matter whether the calling thread flushes them.
  static ScreenTolerance of(const Tolerance& exact) {
    const auto atol = static_cast<float>(exact.atol);
    const bool rtol_suits =
        to_bits(exact.rtol) == 0 || (exact.rtol > 0x1p-100 && exact.rtol < 0x1p60);
    return {exact,      static_cast<float>(exact.rtol),
            atol,       atol > exact.atol ? std::nextafter(atol, 0.0F) : atol,
            rtol_suits, rtol_suits && (to_bits(exact.atol) == 0 || exact.atol >= 0x1p-126)};
  }
};

template <class Lane>
class Screen {
 public:
  using T = Scalar<Lane>;

  struct Verdict {
    bool close, decided;
  };

  __device__ explicit Screen(const ScreenTolerance& tolerance)
      : symmetric_(tolerance.exact.symmetric ? 1 : 0), asymmetric_(1 - symmetric_) {
    if constexpr (std::is_same_v<T, double>) {
      rtol_ = tolerance.exact.rtol;
      atol_ = tolerance.exact.atol;
      is_usable_ = tolerance.suits_doubles;
    } else {
      rtol_ = tolerance.rtol;
      atol_ = kIsExact<Lane> ? tolerance.atol : tolerance.atol_below;
      is_usable_ = tolerance.suits_floats;
    }
  }

  // An entry of a tensor atol, as the functions below take it.
  __device__ __forceinline__ static T narrowed(double atol) {
    if constexpr (kIsExact<Lane>) {
      return static_cast<T>(atol);
    } else {
      return float_below(atol);
    }
  }

  __device__ __forceinline__ T atol() const { return atol_; }

  // Nothing that the functions below say of a pack holds unless this does.
  template <int kCount>
  __device__ __forceinline__ bool applies_to(const Pairs<Lane, kCount>& pairs) const {
    return is_usable_ & pairs.are_faithful;
  }

  __device__ __forceinline__ Estimate<T> estimate(Lane a, Lane b) const {
    const Bracket<T> x = size_of(a);
    const Bracket<T> y = size_of(b);
    const auto scale = [&](T of_a, T of_b) { return std::fmax(of_a * symmetric_, of_b); };
    return with_error(a, b, {scale(x.value, y.value), scale(x.low, y.low), scale(x.high, y.high)});
  }

  // A bracket's error that is exactly atol still passes, as integers' errors often are.
  __device__ __forceinline__ Bracket<T> limit(Bracket<T> scale, T atol) const {
    // Either rule's bound: multiplying by 0 or 1 rounds nothing, and fmax drops a NaN.
    const auto at = [&](T size) {
      return std::fmax(std::fma(atol, asymmetric_, rtol_ * size), atol);
    };
    if constexpr (kIsExact<Lane>) {
      return exactly(at(scale.value));
    } else {
      return {at(scale.value), std::fmax(at(scale.low) * (1 - kMargin), atol),
              at(scale.high) * (1 + kMargin)};
    }
  }

  // The cheapest proof. It leaves out |a|, which can only raise a bound.
  __device__ __forceinline__ bool proves_close(Lane a, Lane b, T atol) const {
    return judge(a, b, with_error(a, b, size_of(b)), atol).close;
  }

  __device__ __forceinline__ Verdict judge(Lane a, Lane b, T atol) const {
    return judge(a, b, estimate(a, b), atol);
  }

 private:
  __device__ __forceinline__ static Estimate<T> with_error(Lane a, Lane b, Bracket<T> scale) {
    if constexpr (std::is_integral_v<Lane>) {
      return {distance(a, b), scale};
    } else if constexpr (std::is_same_v<Lane, SmallInteger>) {
      return {exactly(std::fabs(a.value - b.value)), scale};
    } else if constexpr (std::is_floating_point_v<Lane>) {
      return {exactly(std::fabs(a - b)), scale};
    } else {
      // Finite parts can have an infinite modulus. That makes the error NaN, which proves nothing.
      const T poison = scale.value * 0;
      if constexpr (kIsExact<Lane>) {
        return {exactly(modulus(a.real - b.real, a.imag - b.imag) + poison), scale};
      } else {
        Bracket<T> error = rough_modulus(a.real - b.real, a.imag - b.imag);
        const bool equal = (a.real == b.real) & (a.imag == b.imag);
        error.high = equal ? 0 : error.high + poison;
        return {error, scale};
      }
    }
  }

  __device__ __forceinline__ Verdict judge(Lane a, Lane b, Estimate<T> gap, T atol) const {
    const Bracket<T> allowed = limit(gap.scale, atol);
    const bool is_within = gap.error.high <= allowed.low;
    // Such an error is of finite values, and is far below any bound that overflowed.
    constexpr T kModerate = static_cast<T>(sizeof(T) == 4 ? 0x1p100 : 0x1p1000);
    const bool is_moderate = kIsWhole<Lane> || gap.error.high < kModerate;
    if constexpr (kIsExact<Lane>) {
      const bool equal = is_equal(a, b);  // keeps the infinities of attention masks on this path
      return {static_cast<bool>(equal | (is_moderate & is_within)),
              static_cast<bool>(equal | is_moderate)};
    } else {
      return {static_cast<bool>(is_moderate & is_within),
              static_cast<bool>(is_moderate & (is_within | (gap.error.low > allowed.high)))};
    }
  }

  T rtol_, atol_, symmetric_, asymmetric_;
  bool is_usable_;
};

}  // namespace torchclose::cuda
