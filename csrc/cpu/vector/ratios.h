// The two ratios of compare. Their divisions would take longer than all the rest, so a scan only
// multiplies, to learn whether a pair exceeds the greatest so far. Few tiles have one that does.
#pragma once

template <class T>
class RatioWatch {
 public:
  explicit RatioWatch(const Record& so_far)
      : relative_(so_far.max_rel_error), used_(so_far.tolerance_used) {}

  [[gnu::always_inline]] void add(const GapLanes<T>& gap, Vector<T> limit) {
    relative_.add(gap.error, gap.scale);
    used_.add(gap.error, limit);
  }

  // False only if no pair that was added raises either ratio.
  [[gnu::always_inline]] bool may_rise() const { return relative_.may_rise() || used_.may_rise(); }

 private:
  struct Greatest {
    Vector<T> ratio;
    Mask<T> signs{};
    bool is_finite;

    // The whole rule may have left a ratio that T cannot hold.
    explicit Greatest(double found)
        : ratio(splat(static_cast<T>(static_cast<T>(found) > found ? 0 : found))),
          is_finite(found < kInfinity<double>) {}

    // A fused result has the sign of the exact one, even where it underflows.
    [[gnu::always_inline]] void add(Vector<T> error, Vector<T> divisor) {
      signs |= kIsFused ? (Mask<T>)multiply_subtract(ratio, divisor, error) : ~Mask<T>{};
    }

    [[gnu::always_inline]] bool may_rise() const {
      return is_finite && lane_bits((Vector<T>)signs) != 0;
    }
  };

  Greatest relative_, used_;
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
      const auto a = row.values(row.a, i);
      const auto b = row.values(row.b, i);
      const GapLanes<T> gap = measure_lanes<Value>(a, b, lanes.symmetric);
      const Vector<T> limit = lanes.bound(gap.scale, row.bounding_atol(i));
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
