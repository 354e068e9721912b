// What the vector code cannot decide goes to core/rule.h, a pair at a time: overflows, huge
// tolerances, integers far apart, and short rows.
#pragma once

// These three are compiled once for each arithmetic type, not for each pair of dtypes.
template <class Value>
[[gnu::noinline]] bool is_pair_close(Value a, Value b, const Tolerance& tolerance, double atol) {
  return is_close(a, b, tolerance, atol);
}

template <class Value>
[[gnu::noinline]] void add_pair(Value a, Value b, int64_t index, const Tolerance& tolerance,
                                const Lattice& lattice, double atol, Record& record) {
  record.add(a, b, index, tolerance, lattice, atol);
}

template <class Value>
[[gnu::noinline]] void note_required_atol(Value a, Value b, const Tolerance& tolerance,
                                          Record& record) {
  leave_vector_code();
  record.note_required_atol(a, b, tolerance);
}

// Not rounded to the arithmetic type.
template <class Row>
[[gnu::always_inline]] inline double exact_atol(const Batch& batch, int64_t row, int64_t i) {
  return batch.atols == nullptr ? batch.float_atols[i] : batch.atols[Row::kPerPair ? i : row];
}

// Whether the pairs [begin, end) of row `r` are all close. `verdicts`, the row's, may be null.
template <class Row>
[[gnu::noinline]] bool judge_by_rule(const Batch& batch, int64_t r, int64_t begin, int64_t end,
                                     const Tolerance& tolerance, bool* verdicts) {
  using Value = typename Row::Value;
  const Row row(batch, r);
  leave_vector_code();
  bool is_all_close = true;
  for (int64_t i = begin; i < end; ++i) {
    const bool close = is_pair_close(widen<Value>(row.a[i]), widen<Value>(row.b[i]), tolerance,
                                     exact_atol<Row>(batch, r, i));
    is_all_close &= close;
    if (verdicts != nullptr) {
      verdicts[i] = close;
    }
  }
  return is_all_close;
}

// Walks backwards: where errors grow along the data, the first pair settles required_atol.
template <class Row>
[[gnu::noinline]] void add_by_rule(const Batch& batch, const Tolerance& tolerance,
                                   const Lattice& lattice, const Positions& positions,
                                   Record& record) {
  using Value = typename Row::Value;
  leave_vector_code();
  for (int64_t r = batch.rows - 1; r >= 0; --r) {
    const Row row(batch, r);
    for (int64_t i = row.count - 1; i >= 0 && !row.is_left_out(); --i) {
      if (batch.selects(r * row.count + i)) {
        add_pair(widen<Value>(row.a[i]), widen<Value>(row.b[i]), positions.at(r * row.count + i),
                 tolerance, lattice, exact_atol<Row>(batch, r, i), record);
      }
    }
  }
}
