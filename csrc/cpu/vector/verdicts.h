// The folds of allclose and isclose. What the ordinary case cannot decide goes to the scalar rule.
#pragma once

template <class T>
struct VerdictLanes {
  Mask<T> close;     // surely close
  Mask<T> decided;   // surely not close, unless in `close`
  Mask<T> ordinary;  // most of `decided`, and cheaper to find
};

template <class T>
struct Judge {
  const ToleranceLanes<T> tolerance;
  // A bound that is infinite, or has overflowed, surely passes an error up to this. One that is
  // infinite only because rtol does not fit in T says nothing.
  const Vector<T> ceiling;

  [[gnu::always_inline]] explicit Judge(const Tolerance& given)
      : tolerance(given),
        ceiling(splat<T>(
            given.rtol > kLargest<T> && given.rtol < kInfinity<double> ? -1 : kLargest<T> / 2)) {}

  template <class Row>
  [[gnu::always_inline]] VerdictLanes<T> operator()(const Row& row, int64_t i) const {
    using Value = typename Row::Value;
    const auto a = load<Value>(row.a + i);
    const auto b = load<Value>(row.b + i);
    const Vector<T> atol = row.atol_lanes(i);
    const GapLanes<T> gap = measure_lanes<Value>(a, b, tolerance.symmetric);
    const Vector<T> limit = tolerance.bound(gap.scale, atol);
    // A real difference that overflows exceeds any bound up to the ceiling. A modulus may not.
    const Mask<T> is_measured = kIsComplex<Value> ? gap.error < kInfinity<T> : limit <= ceiling;
    VerdictLanes<T> verdicts{.close = ((gap.error <= vmin(ceiling, limit)) & ~gap.inexact) |
                                      same_lanes<Value>(a, b, tolerance.equal_nan),
                             .decided = ((gap.error > limit) & is_measured & ~gap.inexact) |
                                        ~(finite_lanes<Value>(a) & finite_lanes<Value>(b)),
                             .ordinary = (gap.error + limit <= ceiling) & ~gap.inexact};
    if constexpr (Row::kPerPair) {
      const Mask<T> is_valid = atol >= 0;
      verdicts.close &= is_valid;
      verdicts.decided |= ~is_valid;
    }
    return verdicts;
  }
};

// Eight bits as eight bools.
[[gnu::always_inline]] inline uint64_t spread_bits(uint32_t bits) {
  const uint64_t isolated = ((bits & 0xffU) * 0x0101010101010101U) & 0x8040201008040201U;
  return ((isolated + 0x7f7f7f7f7f7f7f7fU) >> 7) & 0x0101010101010101U;
}

// The elements judged between two branches. A row's last step overlaps the one before it.
template <class Value>
inline constexpr int64_t kStep = 128 / sizeof(Real<Value>);

template <class Row>
[[gnu::always_inline]] inline bool all_close_under(const Batch& batch, const Tolerance& tolerance) {
  using T = typename Row::T;
  const Judge<T> judge(tolerance);
  for (int64_t r = 0; r < batch.rows; ++r) {
    const Row row(batch, r);
    if (row.is_left_out()) {
      row.pass_over();
      continue;
    }
    if (row.is_invalid() || row.count < kStep<T>) {
      if (row.is_invalid() || !judge_by_rule<Row>(batch, r, 0, row.count, tolerance, nullptr)) {
        return false;
      }
      continue;
    }
    for (int64_t start = 0; start < row.count; start += kStep<T>) {
      const int64_t i = smaller(start, row.count - kStep<T>);
      row.prefetch(i, kStep<T>);
      batch.prefetch_entries(i, kStep<T>);
      auto close = ~Mask<T>{};
#pragma GCC unroll 8
      for (int64_t j = 0; j < kStep<T>; j += kLanes<T>) {
        close &= judge(row, i + j).close;
      }
      if (lane_bits((Vector<T>)close) != kAllLanes<T> &&
          !judge_by_rule<Row>(batch, r, i, i + kStep<T>, tolerance, nullptr)) [[unlikely]] {
        return false;
      }
    }
  }
  return true;
}

// The default rule has a loop of its own, with no branch on either option.
template <class Row>
bool all_close(const Batch& batch, const Tolerance& tolerance) {
  return tolerance.equal_nan || tolerance.symmetric
             ? all_close_under<Row>(batch, tolerance)
             : all_close_under<Row>(batch, {tolerance.rtol, tolerance.atol, false, false});
}

// Returns false, with nothing written, if the step needs the scalar rule.
template <class Row, class T>
[[gnu::always_inline]] inline bool write_step(const Row& row, int64_t i, const Judge<T>& judge,
                                              bool* verdicts) {
  constexpr uint32_t kWholeStep = ~0U >> (32 - kStep<T>);
  uint32_t close = 0;
  auto ordinary = ~Mask<T>{};
#pragma GCC unroll 8
  for (int64_t j = 0; j < kStep<T>; j += kLanes<T>) {
    const VerdictLanes<T> lanes = judge(row, i + j);
    close |= lane_bits((Vector<T>)lanes.close) << j;
    ordinary &= lanes.ordinary;
  }
  if (close == kWholeStep) {
    memset(verdicts, 1, kStep<T>);
    return true;
  }
  if (lane_bits((Vector<T>)ordinary) != kAllLanes<T>) {
    uint32_t decided = close;
#pragma GCC unroll 1
    for (int64_t j = 0; j < kStep<T>; j += kLanes<T>) {
      decided |= lane_bits((Vector<T>)judge(row, i + j).decided) << j;
    }
    if (decided != kWholeStep) [[unlikely]] {
      return false;
    }
  }
  for (int64_t j = 0; j < kStep<T>; j += 8) {
    const uint64_t bools = spread_bits(close >> j);
    memcpy(verdicts + j, &bools, sizeof(bools));
  }
  return true;
}

template <class Row>
void write_verdicts(const Batch& batch, const Tolerance& tolerance, bool* verdicts) {
  using T = typename Row::T;
  const Judge<T> judge(tolerance);
  for (int64_t r = 0; r < batch.rows; ++r, verdicts += batch.columns) {
    const Row row(batch, r);
    if (row.is_left_out() || row.is_invalid()) {
      row.pass_over();
      memset(verdicts, row.is_left_out() ? 1 : 0, row.count);
      continue;
    }
    if (row.count < kStep<T>) {
      judge_by_rule<Row>(batch, r, 0, row.count, tolerance, verdicts);
      continue;
    }
    for (int64_t start = 0; start < row.count; start += kStep<T>) {
      const int64_t i = smaller(start, row.count - kStep<T>);
      row.prefetch(i, kStep<T>);
      batch.prefetch_entries(i, kStep<T>);
      if (!write_step(row, i, judge, verdicts + i)) [[unlikely]] {
        judge_by_rule<Row>(batch, r, i, i + kStep<T>, tolerance, verdicts);
      }
    }
  }
}
