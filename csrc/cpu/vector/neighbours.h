// A screen for float8 on the bytes themselves, which takes a tenth of the work of decoding them.
// Two results in so coarse a format are mostly equal, or one step apart.
#pragma once

template <class Stored>
struct Neighbours {
  explicit Neighbours(const Tolerance& /*tolerance*/) {}
  void set_atol(double /*atol*/) {}
  bool pass_line(const void* /*a*/, const void* /*b*/) const { return false; }
};

template <int kMantissaBits, int kBias, Specials kSpecials>
class Neighbours<Float8<kMantissaBits, kBias, kSpecials>> {
 public:
  explicit Neighbours(const Tolerance& tolerance) : rtol_allows_step_(tolerance.rtol >= kStep) {}

  // A step is at most kStep times either value, or else it is that between subnormals.
  [[gnu::always_inline]] void set_atol(double atol) {
    const bool allows_step = rtol_allows_step_ && atol >= kStep * 2 / (1 << kBias);
    steps_ = allows_step ? Bytes{} + 1 : Bytes{};
  }

  // Whether 64 pairs are all finite, and no more steps apart than the tolerance allows anywhere.
  [[gnu::always_inline]] bool pass_line(const void* a, const void* b) const {
    Bytes failed{};
    for (size_t i = 0; i < 64; i += sizeof(Bytes)) {
      const Bytes x = read_register<uint8_t>(static_cast<const char*>(a) + i);
      const Bytes y = read_register<uint8_t>(static_cast<const char*>(b) + i);
      const Bytes distance = (x > y ? x : y) - (x < y ? x : y);
      // In every format, a NaN lies between the codes of one sign and those of the other.
      failed |= (Bytes)((distance > steps_) | is_special(x) | is_special(y));
    }
    return lane_bits((Floats)((Mask<float>)failed != 0)) == 0;
  }

 private:
  using Bytes = Vector<uint8_t>;
  static constexpr double kStep = 1.0 / (1 << kMantissaBits);

  [[gnu::always_inline]] static auto is_special(Bytes x) {
    if constexpr (kSpecials == Specials::kNegativeZeroIsNan) {
      return x == 0x80;
    } else {
      constexpr uint8_t kFirst = kSpecials == Specials::kIeee ? 0x80 - (1 << kMantissaBits) : 0x7f;
      return (x & 0x7f) >= kFirst;
    }
  }

  bool rtol_allows_step_;
  Bytes steps_{};
};
