// The folds of allclose and isclose. Whatever the vectors cannot decide goes to the scalar rule.
#pragma once

template <class T>
struct VerdictLanes {
  Mask<T> close;    // surely close
  Mask<T> decided;  // surely not close, unless in `close`
};

template <class Value, class A, class B>
[[gnu::always_inline]] inline VerdictLanes<Real<Value>> judge_lanes(
    const A* from_a, const B* from_b, const ToleranceLanes<Real<Value>>& tolerance) {
  using T = Real<Value>;
  const auto a = load<Value>(from_a);
  const auto b = load<Value>(from_b);
  const GapLanes<T> gap = measure_lanes<Value>(a, b, tolerance.symmetric);
  const Vector<T> limit = tolerance.bound(gap.scale);
  const Mask<T> reliable = (limit < kInfinity<T>)&~gap.inexact;
  return {
      ((gap.error <= limit) & reliable) | same_lanes<Value>(a, b, tolerance.equal_nan),
      ((gap.error < kInfinity<T>)&reliable) | ~(finite_lanes<Value>(a) & finite_lanes<Value>(b))};
}

// Writes the mask if there is one; otherwise stops at the first miss.
template <class Value, class A, class B>
[[gnu::noinline]] bool judge_each(const A* a, const B* b, int64_t count, const Tolerance& tolerance,
                                  bool* mask) {
  for (int64_t i = 0; i < count; ++i) {
    const bool close = is_close(widen<Value>(a[i]), widen<Value>(b[i]), tolerance);
    if (mask != nullptr) {
      mask[i] = close;
    } else if (!close) {
      return false;
    }
  }
  return true;
}

// The elements judged between two branches.
template <class Value>
inline constexpr int64_t kStep = 128 / sizeof(Real<Value>);

// An infinite atol passes every finite pair. The largest finite one passes nearly all, and unlike
// an infinite bound it can be decided in the vectors.
template <class T>
ToleranceLanes<T> verdict_tolerance(Tolerance tolerance) {
  if (tolerance.atol == kInfinity<double>) {
    tolerance.rtol = 0;
    tolerance.atol = std::numeric_limits<T>::max();
  }
  return ToleranceLanes<T>(tolerance);
}

template <class Value, class A, class B>
bool all_close(const void* a_data, const void* b_data, int64_t count, const Tolerance& tolerance) {
  const A* a = static_cast<const A*>(a_data);
  const B* b = static_cast<const B*>(b_data);
  const auto lanes = verdict_tolerance<Real<Value>>(tolerance);
  int64_t i = 0;
  for (; i + kStep<Value> <= count; i += kStep<Value>) {
    prefetch_ahead(a + i, kStep<Value>);
    prefetch_ahead(b + i, kStep<Value>);
    auto close = ~Mask<Real<Value>>{};
#pragma GCC unroll 8
    for (int64_t j = 0; j < kStep<Value>; j += kLanes<Value>) {
      close &= judge_lanes<Value>(a + i + j, b + i + j, lanes).close;
    }
    if (lane_bits((Vector<Real<Value>>)close) != kAllLanes<Value> &&
        !judge_each<Value>(a + i, b + i, kStep<Value>, tolerance, nullptr)) [[unlikely]] {
      return false;
    }
  }
  return judge_each<Value>(a + i, b + i, count - i, tolerance, nullptr);
}

// Eight bits as eight bools.
[[gnu::always_inline]] inline uint64_t spread_bits(uint32_t bits) {
  const uint64_t isolated = ((bits & 0xffU) * 0x0101010101010101U) & 0x8040201008040201U;
  return ((isolated + 0x7f7f7f7f7f7f7f7fU) >> 7) & 0x0101010101010101U;
}

template <class Value, class A, class B>
void write_mask(const void* a_data, const void* b_data, int64_t count, const Tolerance& tolerance,
                bool* mask) {
  using T = Real<Value>;
  constexpr uint32_t kWholeStep = ~0U >> (32 - kStep<Value>);
  const A* a = static_cast<const A*>(a_data);
  const B* b = static_cast<const B*>(b_data);
  const auto lanes = verdict_tolerance<T>(tolerance);
  int64_t i = 0;
  for (; i + kStep<Value> <= count; i += kStep<Value>) {
    prefetch_ahead(a + i, kStep<Value>);
    prefetch_ahead(b + i, kStep<Value>);
    uint32_t close = 0;
#pragma GCC unroll 8
    for (int64_t j = 0; j < kStep<Value>; j += kLanes<Value>) {
      close |= lane_bits((Vector<T>)judge_lanes<Value>(a + i + j, b + i + j, lanes).close) << j;
    }
    if (close == kWholeStep) {
      memset(mask + i, 1, kStep<Value>);
      continue;
    }
    uint32_t decided = close;
    for (int64_t j = 0; j < kStep<Value>; j += kLanes<Value>) {
      decided |= lane_bits((Vector<T>)judge_lanes<Value>(a + i + j, b + i + j, lanes).decided) << j;
    }
    if (decided != kWholeStep) [[unlikely]] {
      judge_each<Value>(a + i, b + i, kStep<Value>, tolerance, mask + i);
      continue;
    }
    for (int64_t j = 0; j < kStep<Value>; j += 8) {
      const uint64_t bools = spread_bits(close >> j);
      memcpy(mask + i + j, &bools, sizeof(bools));
    }
  }
  judge_each<Value>(a + i, b + i, count - i, tolerance, mask + i);
}
