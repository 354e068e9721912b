// Record::add on lanes of double, for the tiles whose sums or bounds leave the range of a scan.
#pragma once

// Sums products of any finite doubles. Each factor is scaled as moderated() would scale the largest
// so far; what is then too small to matter is dropped, since underflows are slow.
class WholeSum {
 public:
  explicit WholeSum(Sum& total) : total_(total) {}

  // Adds x * y * unit^2.
  [[gnu::always_inline]] void add(Doubles x, Doubles y, Doubles unit = splat(1.0)) {
    while (left_.is_exceeded(x) || right_.is_exceeded(y)) [[unlikely]] {
        flush();
        left_.range += left_.is_exceeded(x) ? 1 : 0;
        right_.range += right_.is_exceeded(y) ? 1 : 0;
      }
    lanes_ = multiply_add(left_.apply(x) * unit, right_.apply(y) * unit, lanes_);
  }

  void flush() {
    const Sum part{lane_total<double>(lanes_), left_.exponent() + right_.exponent()};
    lanes_ = Doubles{};
    if (part.value != 0) {
      leave_vector_code();
      total_ = total_ + part;
    }
  }

 private:
  struct Scale {
    static constexpr double kLeast[]{0, 0x1p-500, 0x1p200};
    static constexpr double kMost[]{0x1p-400, 0x1p400, kInfinity<double>};
    static constexpr double kFactor[]{0x1p700, 1, 0x1p-700};

    int range = 0;

    int exponent() const { return 700 * (range - 1); }

    [[gnu::always_inline]] bool is_exceeded(Doubles x) const {
      return any_lane(vabs(x) > kMost[range]);
    }

    [[gnu::always_inline]] Doubles apply(Doubles x) const {
      return zero_unless<double>(vabs(x) > kLeast[range], x) * kFactor[range];
    }
  };

  Sum& total_;
  Scale left_, right_;
  Doubles lanes_{};
};

template <class Value>
struct WholeParts {
  WholeSum a_squares, b_squares, products;
  UlpOnLattice<Real<Value>> ulp;

  [[gnu::always_inline]] void add_parts(Doubles a, Doubles b) {
    a_squares.add(a, a);
    b_squares.add(b, b);
    products.add(a, b);
    if constexpr (std::is_same_v<Value, float>) {
      ulp.add_parts(to_floats(a, a), to_floats(b, b));
    } else {
      ulp.add_parts(a, b);
    }
  }
};

template <class Value>
[[gnu::noinline]] void note_required_atol(Value a, Value b, const Tolerance& tolerance,
                                          Record& record) {
  leave_vector_code();
  record.note_required_atol(a, b, tolerance);
}

// Walks backwards, for the reason that raise_required_atol does.
template <class Value>
[[gnu::noinline]] void add_staged(const Staged<Value>& pairs, const Tolerance& tolerance,
                                  const Lattice& lattice, const Positions& positions,
                                  Record& record) {
  WholeSum error_squares(record.error_squares);
  WholeParts<Value> parts{WholeSum(record.a_squares), WholeSum(record.b_squares),
                          WholeSum(record.products), UlpOnLattice<Real<Value>>(lattice)};
  Doubles relative{};
  for (int64_t i = (pairs.count - 1) & -kLanes<double>; i >= 0; i -= kLanes<double>) {
    const WholeRule<Value> rule = pairs.rule_at(i, tolerance);
    const auto judged = rule.under(pairs.atols_at(i));
    const Mask<double> misses = rule.misses(judged);
    record.mismatches += __builtin_popcount(lane_bits((Doubles)misses));
    record.nonfinite_mismatches += __builtin_popcount(lane_bits((Doubles)(misses & ~rule.finite)));
    error_squares.add(judged.gap.error, judged.gap.error, judged.unit);
    add_each_part(rule.a, rule.b, parts);

    const Doubles share = judged.gap.error / judged.limit;
    const Doubles ratio = judged.gap.error / judged.gap.scale;
    relative = vmax(judged.ordinary ? rounded_as<Value>(ratio) : ratio, relative);
    const Doubles past_one =
        1 + (judged.ordinary ? splat<double>(kEpsilon<Real<Value>>) : splat(kEpsilon<double>));
    const Doubles valid_used =
        vmax(judged.ordinary ? rounded_as<Value>(share) : share, misses ? past_one : Doubles{});
    const Doubles used = pairs.atols_at(i) >= 0 ? valid_used : splat(kInfinity<double>);
    const bool may_tie = record.is_new_worst(record.tolerance_used, positions.lowest);
    const Mask<double> worse =
        may_tie ? used >= record.tolerance_used : used > record.tolerance_used;
    for (uint32_t bits = lane_bits((Doubles)(worse & rule.finite)); bits != 0; bits &= bits - 1) {
      record.note_worst(used[__builtin_ctz(bits)], positions.at(i + __builtin_ctz(bits)));
    }

    const Doubles error = judged.gap.error * judged.unit;
    if (any_lane(error >= record.max_abs_error)) {
      for (int lane = 0; lane < kLanes<double>; ++lane) {
        record.note_error(error[lane], judged.gap.excess[lane]);
      }
    }
    const uint32_t beyond = lane_bits((Doubles)~rule.under(splat(record.required_atol)).within);
    for (int lane = kLanes<double> - 1; beyond != 0 && lane >= 0; --lane) {
      if ((beyond >> lane & 1) != 0) {
        note_required_atol(pairs.a[i + lane], pairs.b[i + lane], tolerance, record);
      }
    }
  }
  record.max_rel_error = larger(largest_lane<double>(relative), record.max_rel_error);
  record.max_ulp = larger(parts.ulp.result(), record.max_ulp);
  for (WholeSum* sum : {&error_squares, &parts.a_squares, &parts.b_squares, &parts.products}) {
    sum->flush();
  }
}

template <class Row>
[[gnu::noinline]] void add_by_whole_rule(const Batch& batch, const Tolerance& tolerance,
                                         const Lattice& lattice, Positions positions,
                                         Record& record) {
  Staged<typename Row::Value> pairs;
  for (int64_t r = 0; r < batch.rows; ++r) {
    for (Row row(batch, r); row.count > 0; row = row.from(pairs.count)) {
      pairs.fill(row);
      add_staged(pairs, tolerance, lattice, positions, record);
      positions.start += pairs.count;
    }
  }
}
