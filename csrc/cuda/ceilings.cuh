// The screen of compare: a proof that a pair can raise none of a record's maxima.
#pragma once

#include "core/record.h"
#include "cuda/screen.cuh"

namespace torchclose::cuda {

// Sums of squares within this range have lost nothing that matters to underflow or overflow.
template <class T>
inline constexpr T kLeastSum = static_cast<T>(sizeof(T) == 4 ? 0x1p-90 : 0x1p-800);
template <class T>
inline constexpr T kGreatestSum = static_cast<T>(sizeof(T) == 4 ? 0x1p100 : 0x1p800);

template <class T>
__device__ T rounded_down(double x) {
  if constexpr (std::is_same_v<T, float>) {
    return float_below(x);
  } else {
    return x;
  }
}

// Proves without dividing that error / size rounds to no more than some ratio. Ties must pass,
// since narrow dtypes are full of them.
template <class Lane>
struct RatioCeiling {
  using T = Scalar<Lane>;

  // Keeps the remainder of any division from underflowing, so that it is exact where it matters.
  static constexpr T kScale = static_cast<T>(sizeof(T) == 4 ? 0x1p52 : 0x1p110);
  // Beyond these, a step of the ratio or a bracket's bound could underflow.
  static constexpr double kLeast = 0x1p-100, kGreatest = 0x1p60;

  T most, half_step;  // times kScale

  __device__ static RatioCeiling at(double ratio) {
    const double held = ratio < kLeast ? 0 : smaller(ratio, kGreatest);
    const T most = rounded_down<T>(ratio == kInfinity<double> ? ratio : held) * kScale;
    return {most, bit_cast<T>(to_bits(most) & to_bits(kInfinity<T>)) * (kEpsilon<T> / 2)};
  }

  // An infinite ratio admits all, if need be through a NaN.
  __device__ __forceinline__ bool admits(T error, T size) const {
    const T remainder = std::fma(most, size, -(error * kScale));
    // A bracket knows nothing of how the rule's own quotient rounds.
    return !((kIsExact<Lane> ? std::fma(half_step, size, remainder) : remainder) < 0);
  }
};

// Integers often tie at a ratio that no float holds, such as 1 / 3. A pair cannot exceed the ratio
// if its error is no greater than this one's, and its size no smaller.
struct WholePair {
  float error, size;

  // The nearest to a guess, if `ratio_of` it is within `most`.
  template <class RatioOf>
  __device__ static WholePair near(double error, double size, double most, RatioOf ratio_of) {
    const auto whole = [](double x) { return std::floor(smaller(larger(x, 0.0), 0x1p24) + 0.5); };
    error = whole(error);
    size = whole(size);
    return {ratio_of(error, size) <= most ? static_cast<float>(error) : 0,
            static_cast<float>(size)};
  }

  __device__ __forceinline__ bool covers(float other_error, float other_size) const {
    return (other_error <= error) & (other_size >= size);
  }
};

template <class Lane>
struct Ceilings {
  using T = Scalar<Lane>;
  using Ratio = RatioCeiling<Lane>;

  T error, required_atol;
  Ratio relative, used;
  T less_used;  // the `most` for pairs that would win a tie with the worst; 0 admits none
  int64_t worst_index;
  WholePair relative_tie, used_tie, required_tie;
  T to_lattice;        // makes the lattice's subnormals those of T
  Bits<T> steps;       // between two lanes that are multiplied by it
  Bits<T> sign;        // as a constant, the sign bit would cost an instruction more to test
  T least_a, least_b;  // of a pack's sums of squares

  // Those of an empty record. It has no constructor so that it can live in shared memory.
  __device__ static Ceilings lowest() {
    Ceilings ceilings{};
    ceilings.worst_index = INT64_MAX;
    return ceilings;
  }

  // The atol of `least` is the least that any pair has.
  __device__ static Ceilings of(const Record& record, const Lattice& lattice, Tolerance least) {
    Ceilings ceilings{};
    const T error = rounded_down<T>(record.max_abs_error);
    // The square of the greatest error has to dwarf those that underflow.
    ceilings.error = error * error < kLeastSum<T> ? 0 : error;
    ceilings.required_atol = rounded_down<T>(record.required_atol);
    ceilings.relative = Ratio::at(record.max_rel_error);
    ceilings.used = Ratio::at(record.tolerance_used);
    ceilings.less_used = Ratio::at(smaller(record.tolerance_used, Ratio::kGreatest)).most;
    ceilings.less_used *= 1 - kEpsilon<T>;
    ceilings.worst_index = record.worst_index < 0 ? INT64_MAX : record.worst_index;
    if constexpr (kIsWhole<Lane>) {
      ceilings.relative_tie = relative_tie_of(record);
      ceilings.used_tie = tie_at(record.tolerance_used, least, record.max_abs_error);
      ceilings.required_tie =
          tie_at(1, with_atol(least, record.required_atol), record.max_abs_error);
    } else {
      ceilings.to_lattice =
          static_cast<T>((sizeof(T) == 4 ? 0x1p-126 : 0x1p-1022) / lattice.min_normal);
      // One operand lies on the lattice, and the other rounds to it from under half a step away.
      const int shift = lattice.shift - (kIsExact<Lane> ? 0 : 52 - 23);
      ceilings.steps = static_cast<Bits<T>>(record.max_ulp << shift) +
                       (shift < 2 ? 0 : (Bits<T>{1} << (shift - 1)) - 2);
    }
    ceilings.sign = to_bits(-T{0});
    ceilings.least_a = least_beside(record.a_squares);
    ceilings.least_b = least_beside(record.b_squares);
    return ceilings;
  }

  __device__ __forceinline__ bool admits_steps(T a, T b, Range range) const {
    const Bits<T> x = to_bits(range == Range::kFull ? a : a * to_lattice);
    const Bits<T> y = to_bits(range == Range::kFull ? b : b * to_lattice);
    return (((x ^ y) & sign) != 0 ? x + y + sign : absolute_difference(x, y)) <= steps;
  }

 private:
  __device__ static WholePair relative_tie_of(const Record& record) {
    return WholePair::near(record.max_abs_error, record.max_abs_error / record.max_rel_error,
                           record.max_rel_error, [](double x, double size) { return x / size; });
  }

  // Ties are likeliest at a size of 0 and, if there are none there, at the greatest error.
  __device__ static WholePair tie_at(double used, Tolerance tolerance, double greatest_error) {
    const auto ratio_of = [&](double x, double size) { return x / bound(size, tolerance); };
    const WholePair at_zero = WholePair::near(used * tolerance.atol, 0, used, ratio_of);
    if (ratio_of(at_zero.error, 0) == used) {
      return at_zero;
    }
    const double relative = greatest_error / used - (tolerance.symmetric ? 0 : tolerance.atol);
    return WholePair::near(greatest_error, relative / tolerance.rtol, used, ratio_of);
  }

  // Any sum will do once the record's own dwarfs what can underflow.
  __device__ static T least_beside(Sum total) {
    return total.exponent >= 0 && total.value >= kLeastSum<T> ? 0 : kLeastSum<T>;
  }
};

}  // namespace torchclose::cuda
