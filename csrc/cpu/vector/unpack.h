// Turns one register of stored elements into registers of values, in whichever order is cheapest.
// Two operands of one dtype get the same order, which is all that a reduction needs.
#pragma once

template <class Lanes, int kParts>
struct Unpacked {
  static constexpr int kCount = kParts;
  Lanes parts[kParts];
};

template <class Stored>
inline constexpr int64_t kPerRegister = sizeof(Floats) / sizeof(Stored);

template <std::floating_point T>
[[gnu::always_inline]] inline auto unpack(const T* from) {
  return Unpacked<Vector<T>, 1>{{read_register<T>(from)}};
}

[[gnu::always_inline]] inline Unpacked<Floats, 2> unpack(const BFloat16* from) {
  const auto words = read_register<uint32_t>(from);
  return {{(Floats)(words << 16), (Floats)(words & 0xffff0000U)}};
}

[[gnu::always_inline]] inline Unpacked<Floats, 2> unpack(const Half* from) {
  return {{load_floats(from), load_floats(from + kLanes<float>)}};
}

// By way of float16, which the hardware converts. The largest values of float8_e5m2fnuz come out
// as infinity or NaN, so this serves the screen only.
template <int kMantissaBits, int kBias, Specials kSpecials>
[[gnu::always_inline]] inline Unpacked<Floats, 4> unpack(
    const Float8<kMantissaBits, kBias, kSpecials>* from) {
  const auto bytes = read_register<uint8_t>(from);
  Vector<uint8_t> is_nan{};
  if constexpr (kSpecials != Specials::kIeee) {
    is_nan =
        (Vector<uint8_t>)(kSpecials == Specials::kNanOnly ? (bytes | 0x80) == 0xff : bytes == 0x80);
  }
  Unpacked<Floats, 4> result;
  for (int odd = 0; odd < 2; ++odd) {
    const auto pairs = (Vector<uint16_t>)bytes;
    auto halves = odd != 0 ? pairs & 0xff00 : pairs << 8;
    if constexpr (kMantissaBits == 3) {
      halves = (Vector<uint16_t>)((Vector<int16_t>)halves >> 1) & 0xbfff;
    }
    // A NaN spoils its neighbour too, which only sends both to the exact path.
    halves |= (Vector<uint16_t>)is_nan | (Vector<uint16_t>)is_nan << 8;
    Half stored[kPerRegister<Half>];
    memcpy(stored, &halves, sizeof(stored));
    for (int part = 0; part < 2; ++part) {
      const Floats lanes = load_floats(stored + part * kLanes<float>);
      constexpr float kScale = (1 << 16 >> kBias) / 2.0F;
      result.parts[2 * odd + part] = kBias == 15 ? lanes : lanes * kScale;
    }
  }
  return result;
}

template <std::integral T>
[[gnu::always_inline]] inline auto unpack(const T* from) {
  if constexpr (sizeof(T) <= 2) {
    constexpr int kBits = 8 * sizeof(T);
    using Word = std::conditional_t<std::is_signed_v<T>, int32_t, uint32_t>;
    const auto words = read_register<uint32_t>(from);
    Unpacked<Floats, 32 / kBits> result;
    for (int part = 0; part < 32 / kBits; ++part) {
      const auto lanes = (Vector<Word>)(words << (part * kBits)) >> (32 - kBits);
      result.parts[part] = __builtin_convertvector((Vector<int32_t>)lanes, Floats);
    }
    return result;
  } else {
    // As split() in core/load.h: each half of a word goes into the mantissa of a power of two.
    constexpr uint64_t kHighSign = std::is_signed_v<T> ? uint64_t{1} << 63 : 0;
    constexpr uint64_t kLowSign = sizeof(T) == 4 ? kHighSign >> 32 : 0;
    constexpr double kHighBase = sizeof(T) == 4 ? 0x1p52 : 0x1p84;
    const auto words = read_register<uint64_t>(from) ^ (kHighSign | kLowSign);
    const Doubles high = (Doubles)(words >> 32 | to_bits(kHighBase)) -
                         (kHighBase + (sizeof(T) == 4 ? kLowSign : kHighSign));
    const Doubles low = (Doubles)((words & 0xffffffffU) | to_bits(0x1p52)) - (0x1p52 + kLowSign);
    if constexpr (sizeof(T) == 4) {
      return Unpacked<Doubles, 2>{{high, low}};
    } else {
      return Unpacked<IntegerLanes, 1>{{{high, low}}};
    }
  }
}

[[gnu::always_inline]] inline Unpacked<ComplexLanes, 1> unpack(const ComplexOf<float>* from) {
  const Floats parts = read_register<float>(from);
  ComplexLanes lanes{};
  deinterleave(to_doubles<0>(parts), to_doubles<1>(parts), lanes.real, lanes.imag);
  return {{lanes}};
}
