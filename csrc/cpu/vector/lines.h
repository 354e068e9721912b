// The cheapest watch that a scan can keep on the verdicts and on the maxima. Under one atol and the
// asymmetric rule, each of their bounds on the error is a straight line in the scale. A line that
// is drawn a little low needs one fused step for a pair, and need not round as the rule does.
#pragma once

// Beside a value of this size, all that can underflow is less than the margin of `lowered`.
inline constexpr double kLeastCoefficient = 0x1p-100;

// Below `x` by more than all the roundings of a bound and a ratio in float. NaN becomes 0.
[[gnu::always_inline]] inline float lowered(double x) {
  return x >= kLeastCoefficient
             ? static_cast<float>(smaller(x, kMaxCommonTolerance) * (1 - 0x1p-20))
             : 0;
}

// Finds how far the errors rise above slope * scale.
struct Line {
  Floats slope;
  // The bits of slope * scale - error. The lowest negative float has the greatest, and a fused
  // result has the sign of the exact one even where it underflows.
  Vector<uint32_t> lowest{};

  [[gnu::always_inline]] void add(const GapLanes<float>& gap) {
    const auto room = (Vector<uint32_t>)multiply_subtract(slope, gap.scale, gap.error);
    lowest = room > lowest ? room : lowest;
  }

  // False only if no error exceeds slope * scale + intercept, in exact arithmetic.
  [[gnu::always_inline]] bool may_be_crossed(float intercept) const {
    return lane_bits((Floats)(lowest >= to_bits(-intercept))) != 0;
  }
};

template <class Row>
inline constexpr bool kMayWatchByLines =
    kIsFused && !Row::kPerPair && std::is_same_v<typename Row::Value, float>;

// Without an atol a bound can be subnormal, and then it rounds by more than any margin.
[[gnu::always_inline]] inline bool can_watch_by_lines(const Batch& batch,
                                                      const Tolerance& tolerance) {
  return batch.rows == 1 && batch.atols[0] >= kLeastCoefficient && !tolerance.symmetric;
}

// It does not count the misses, and only tells whether there may be any.
class LineWatch {
 public:
  [[gnu::always_inline]] LineWatch(const Batch& batch, const Tolerance& tolerance,
                                   const Record& so_far)
      : atol_(lowered(batch.atols[0])),
        required_atol_(lowered(so_far.required_atol)),
        used_atol_(times_used(atol_, so_far)),
        relative_{ratio_factor<float>(so_far.max_rel_error)},
        rtol_{splat(lowered(tolerance.rtol))},
        used_{splat(times_used(lowered(tolerance.rtol), so_far))} {}

  [[gnu::always_inline]] void add(const GapLanes<float>& gap, Floats /*atol*/) {
    relative_.add(gap);
    rtol_.add(gap);
    used_.add(gap);
  }

  [[gnu::always_inline]] static int64_t misses() { return 0; }

  [[gnu::always_inline]] bool may_miss_more() const { return rtol_.may_be_crossed(atol_); }

  [[gnu::always_inline]] bool needs_more_atol() const {
    return rtol_.may_be_crossed(required_atol_);
  }

  [[gnu::always_inline]] bool ratio_may_rise() const {
    return relative_.may_be_crossed(0) || used_.may_be_crossed(used_atol_);
  }

 private:
  [[gnu::always_inline]] static float times_used(double coefficient, const Record& so_far) {
    return lowered(coefficient * lowered(so_far.tolerance_used));
  }

  const float atol_, required_atol_, used_atol_;
  Line relative_, rtol_, used_;
};
