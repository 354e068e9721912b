// From packs of elements as they are stored to lanes: the values that the screens work on.
#pragma once

#include "core/load.h"
#include "cuda/primitives.cuh"

namespace torchclose::cuda {

// An integer of up to 16 bits. A float holds it, and its differences, exactly.
struct SmallInteger {
  float value;
};

// In these lanes a screen computes what the rule does. In the others (integers, and complex values
// of two floats) the rule works in double, and a screen brackets it in float.
template <class Lane>
inline constexpr bool kIsExact = std::is_floating_point_v<Lane> || std::is_same_v<Lane, Complex>;

template <class Lane>
inline constexpr bool kIsWhole = std::is_integral_v<Lane> || std::is_same_v<Lane, SmallInteger>;

// The type in which a screen computes.
template <class Lane>
using Scalar = std::conditional_t<kIsExact<Lane> && sizeof(Lane) >= 8, double, float>;

// The exponents of both dtypes: all those of their Scalar, or too few for a square to underflow.
enum class Range { kUnknown, kFull, kNarrow };

// A walk calls a pack unfaithful if its own atol reaches this.
inline constexpr float kGreatestAtol = 0x1p100F;

// What a walk hands to a fold.
template <class Lane, int kCount>
struct Pairs {
  static constexpr unsigned kAll = (1U << kCount) - 1;

  Lane a[kCount], b[kCount];
  Scalar<Lane> atol[kCount];
  int64_t out, out_stride = 1;
  // A bit for each pair that exists, and for each that counts. All others are zeros.
  unsigned present = kAll, selected = kAll;
  bool are_faithful;  // false if some lane may not be what its operand holds
  Range range = Range::kUnknown;
};

template <int kBytes>
struct Pack {
  uint32_t words[kBytes / 4];

  // Fills the first kLoaded bytes.
  template <int kLoaded = kBytes>
  __device__ __forceinline__ void load(const void* from) {
#pragma unroll
    for (int64_t i = 0; i < kLoaded / 16; ++i) {
      const uint4 four = load_16_bytes(static_cast<const uint4*>(from) + i);
      memcpy(words + 4 * i, &four, sizeof(four));
    }
  }
};

inline constexpr uint32_t kLowBits = 0x7f7f7f7fU;

// The top bit of each byte tells whether any of its other bits is set.
__device__ __forceinline__ uint32_t any_low_bits(uint32_t bytes) {
  return (bytes & kLowBits) + kLowBits;
}

// Byte `i` of a word. The formats without a negative zero are read as half of their siblings.
// Their greatest values then come out as NaN, of which a screen proves nothing, or are misread.
template <int kMantissaBits, int kBias, Specials kSpecials>
__device__ __forceinline__ float float_at(Float8<kMantissaBits, kBias, kSpecials> /*format*/,
                                          uint32_t word, int i) {
  constexpr int kHalved = kSpecials == Specials::kNegativeZeroIsNan ? -1 : 0;
  uint32_t halves = choose_bytes(word, 0, i < 2 ? 0x1404 : 0x3424);
  if constexpr (kMantissaBits == 3) {
#ifdef TORCHCLOSE_HAS_FLOAT8_HARDWARE
    halves =
        scale_halves<kHalved>(halves_of_e4m3(static_cast<uint16_t>(i < 2 ? word : word >> 16)));
#else
    // Only the NaN carries into the top bit of a half's exponent.
    const uint32_t sizes = (halves >> 1) & 0x3f803f80U;
    halves = scale_halves<8 + kHalved>((halves & 0x80008000U) | sizes |
                                       ((sizes + 0x00800080U) & 0x40004000U));
#endif
  } else {
    halves = scale_halves<kHalved>(halves);
  }
  return value_of(Half{static_cast<uint16_t>(i % 2 == 0 ? halves : halves >> 16)});
}

__device__ __forceinline__ float float_at(Float8E8M0 /*format*/, uint32_t word, int i) {
  return bit_cast<float>((i < 3 ? word << (23 - 8 * i) : word >> 1) & 0x7f800000U);
}

// The top bit of each byte tells whether float_at misreads it.
template <class Stored>
__device__ __forceinline__ uint32_t misread_bytes(uint32_t word) {
  if constexpr (std::is_same_v<Stored, Float8E8M0>) {
    return ~any_low_bits(word ^ (word >> 1));  // 0 and 255
  } else if constexpr (std::is_same_v<Stored, Float8E4M3Uz>) {
    return word & ~any_low_bits(word);  // the NaN
  } else if constexpr (std::is_same_v<Stored, Float8E5M2Uz>) {
    // The NaN, and the greatest exponent: 32768 would equal an infinity of another dtype.
    return (word & ~any_low_bits(word)) | ((word & kLowBits) + 0x04040404U);
  } else {
    return 0;
  }
}

// Placed in the mantissa of 2^23, since a GPU's own conversion is slow.
template <class Stored>
__device__ __forceinline__ SmallInteger small_integer_at(uint32_t word, int i) {
  constexpr bool kIsByte = sizeof(Stored) == 1;
  constexpr float kOffset = std::is_signed_v<Stored> ? (kIsByte ? 0x80 : 0x8000) : 0;
  if constexpr (std::is_signed_v<Stored>) {
    word ^= kIsByte ? 0x80808080U : 0x80008000U;
  } else if constexpr (std::is_same_v<Stored, Bool>) {
    word = ((word | any_low_bits(word)) >> 7) & 0x01010101U;
  }
  const uint32_t choice = kIsByte ? 0x7440 + i : 0x7410 + 0x22 * i;
  return {bit_cast<float>(choose_bytes(word, to_bits(0x1p23F), choice)) - (0x1p23F + kOffset)};
}

template <class Lane, class Stored>
__device__ __forceinline__ Lane as_lane(Stored x) {
  if constexpr (std::is_same_v<Lane, ComplexOf<float>>) {
    return {value_of(x.real), value_of(x.imag)};
  } else {
    return widen<Lane>(x);
  }
}

// Reads the first elements of a pack, and returns whether the lanes are faithful to them.
template <class Stored, class Lane, int kCount, int kBytes>
__device__ __forceinline__ bool unpack(const Pack<kBytes>& pack, Lane (&lanes)[kCount]) {
  static_assert(sizeof(Stored) * kCount <= kBytes);
  constexpr bool kIsFloat8 =
      sizeof(Stored) == 1 && !std::is_integral_v<Stored> && !std::is_same_v<Stored, Bool>;
  uint32_t misread = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const uint32_t* words = pack.words + i * sizeof(Stored) / 4;
    if constexpr (kIsFloat8) {
      lanes[i] = as_lane<Lane>(float_at(Stored{}, *words, i % 4));
      misread |= misread_bytes<Stored>(*words);
    } else if constexpr (std::is_same_v<Lane, SmallInteger>) {
      lanes[i] = small_integer_at<Stored>(*words, i % (4 / sizeof(Stored)));
    } else if constexpr (std::is_same_v<Stored, BFloat16>) {
      lanes[i] =
          as_lane<Lane>(bit_cast<float>(choose_bytes(*words, 0, i % 2 == 0 ? 0x1044 : 0x3244)));
    } else {
      Stored stored;
      const uint32_t shifted = *words >> (8 * (i * sizeof(Stored) % 4));
      memcpy(&stored, sizeof(Stored) < 4 ? &shifted : words, sizeof(Stored));
      lanes[i] = as_lane<Lane>(stored);
      if constexpr (std::is_same_v<Stored, uint64_t> && std::is_same_v<Lane, int64_t>) {
        misread |= words[1] & 0x80000000U;
      }
    }
  }
  return (misread & ~kLowBits) == 0;
}

}  // namespace torchclose::cuda
