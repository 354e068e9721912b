// The two ratios of compare. Their divisions would take longer than all the rest, so a scan only
// multiplies, to learn whether a pair exceeds the greatest so far. Few tiles have one that does.
#pragma once

// Nothing exceeds an infinite ratio, and a NaN keeps its sign even when multiplied by 0. The
// scalar rule may have left a finite ratio that T cannot hold.
template <class T>
[[gnu::always_inline]] inline Vector<T> ratio_factor(double ratio) {
  if (ratio == kInfinity<double>) {
    return splat(std::numeric_limits<T>::quiet_NaN());
  }
  return splat(static_cast<T>(static_cast<T>(ratio) > ratio ? 0 : ratio));
}

template <class T>
class RatioWatch {
 public:
  [[gnu::always_inline]] explicit RatioWatch(const Record& so_far)
      : relative_(ratio_factor<T>(so_far.max_rel_error)),
        used_(ratio_factor<T>(so_far.tolerance_used)) {}

  // A fused result has the sign of the exact one, even where it underflows.
  [[gnu::always_inline]] void add(const GapLanes<T>& gap, Vector<T> limit) {
    signs_ |= (Mask<T>)multiply_subtract(relative_, gap.scale, gap.error) |
              (Mask<T>)multiply_subtract(used_, limit, gap.error);
  }

  // False only if no pair that was added raises either ratio.
  [[gnu::always_inline]] bool may_rise() const {
    return !kIsFused || lane_bits((Vector<T>)signs_) != 0;
  }

 private:
  Vector<T> relative_, used_;
  Mask<T> signs_{};
};

template <class T>
struct Ratios {
  T relative, used;
};

// Among the finite pairs. One that is no greater than `so_far` has it may come out lower.
template <class Row>
Ratios<typename Row::T> greatest_ratios(const Batch& batch, const Tolerance& tolerance,
                                        const Record& so_far) {
  using Value = typename Row::Value;
  using T = Real<Value>;
  const ToleranceLanes<T> lanes(tolerance);
  const RatioWatch<T> fresh(so_far);
  Vector<T> relative{};
  Vector<T> used{};
  for (int64_t r = 0; r < batch.rows; ++r) {
    const Row row(batch, r);
    for (int64_t start = 0; start < row.count && !row.is_left_out(); start += kLanes<Value>) {
      const int64_t i = smaller(start, row.count - kLanes<Value>);
      const auto a = load<Value>(row.a + i);
      const auto b = load<Value>(row.b + i);
      const GapLanes<T> gap = measure_lanes<Value>(a, b, lanes.symmetric);
      const Vector<T> limit = lanes.bound(gap.scale, row.atol_lanes(i));
      RatioWatch<T> watch = fresh;
      watch.add(gap, limit);
      if (watch.may_rise()) {
        const Vector<T> error =
            zero_unless<T>(finite_lanes<Value>(a) & finite_lanes<Value>(b), gap.error);
        // vmax drops the NaN of 0 / 0.
        relative = vmax(error / gap.scale, relative);
        used = vmax(error / limit, used);
      }
    }
  }
  return {largest_lane<T>(relative), largest_lane<T>(used)};
}
