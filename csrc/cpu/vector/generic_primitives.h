// The primitives in plain C++, for vectors of any width. They define what the others must do.
#pragma once

inline constexpr int kDoubleLanes = sizeof(Doubles) / sizeof(double);

template <class Stored>
inline Floats load_floats(const Stored* from) {
  Floats lanes{};
  for (int lane = 0; lane < 2 * kDoubleLanes; ++lane) {
    lanes[lane] = value_of(from[lane]);
  }
  return lanes;
}

// The sign bit of lane i, as bit i.
template <class Lanes>
inline uint32_t lane_bits(Lanes lanes) {
  constexpr size_t kWidth = sizeof(lanes[0]);
  uint32_t bits = 0;
  for (size_t lane = 0; lane < sizeof(lanes) / kWidth; ++lane) {
    bits |= static_cast<uint32_t>(to_bits(+lanes[lane]) >> (8 * kWidth - 1)) << lane;
  }
  return bits;
}

// Both give `y` where either is NaN.
template <class Lanes>
inline Lanes vmax(Lanes x, Lanes y) {
  return x > y ? x : y;
}

template <class Lanes>
inline Lanes vmin(Lanes x, Lanes y) {
  return x < y ? x : y;
}

inline Doubles vsqrt(Doubles x) {
  for (int lane = 0; lane < kDoubleLanes; ++lane) {
    x[lane] = std::sqrt(x[lane]);
  }
  return x;
}

// Whether the next two round only once.
#ifdef __aarch64__
inline constexpr bool kIsFused = true;
#else
inline constexpr bool kIsFused = false;
#endif

// Not for the rule, whose every step rounds.
template <class Lanes>
inline Lanes multiply_add(Lanes x, Lanes y, Lanes sum) {
  if constexpr (kIsFused) {
    for (size_t lane = 0; lane < sizeof(x) / sizeof(x[0]); ++lane) {
      sum[lane] = std::fma(x[lane], y[lane], sum[lane]);
    }
    return sum;
  } else {
    return x * y + sum;
  }
}

template <class Lanes>
inline Lanes multiply_subtract(Lanes x, Lanes y, Lanes z) {
  return multiply_add(x, y, -z);
}

// The lower (0) or upper (1) half of the lanes.
template <int kHalf>
inline Doubles to_doubles(Floats x) {
  Doubles result{};
  for (int lane = 0; lane < kDoubleLanes; ++lane) {
    result[lane] = x[kHalf * kDoubleLanes + lane];
  }
  return result;
}

inline Floats to_floats(Doubles low, Doubles high) {
  Floats result{};
  for (int lane = 0; lane < kDoubleLanes; ++lane) {
    result[lane] = static_cast<float>(low[lane]);
    result[kDoubleLanes + lane] = static_cast<float>(high[lane]);
  }
  // Without this, GCC 12 drops the rounding of lanes that are widened again.
  asm("" : "+m"(result));
  return result;
}

// Comes before the scalar rule. Its rare paths are baseline code, which x86 runs many times slower
// while the upper halves of the vector registers are in use, and GCC does not always clear them.
inline void leave_vector_code() {}

inline void deinterleave(Doubles first, Doubles second, Doubles& even, Doubles& odd) {
  even = odd = Doubles{};
  for (int lane = 0; lane < kDoubleLanes; ++lane) {
    const Doubles& from = 2 * lane < kDoubleLanes ? first : second;
    even[lane] = from[2 * lane % kDoubleLanes];
    odd[lane] = from[2 * lane % kDoubleLanes + 1];
  }
}
