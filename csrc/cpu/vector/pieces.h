// Cuts the rows of a batch into pieces of whole steps, for a scan that must meet each pair once.
#pragma once

// A scan takes whole registers of the narrower operand, and enough doubles to fill one with floats.
template <class Row>
inline constexpr int64_t kScanStep =
    kLanes<float>*(sizeof(typename Row::A) == 2 || sizeof(typename Row::B) == 2 ? 2 : 1);

// Copies a step, with zeros for its first `blank` elements.
template <class Stored, size_t kCount>
[[gnu::always_inline]] inline const Stored* blank_start(const Stored* from, int64_t blank,
                                                        Stored (&to)[kCount]) {
  Vector<int16_t> byte{};
  for (int lane = 0; lane < kPerRegister<int16_t>; ++lane) {
    byte[lane] = static_cast<int16_t>(2 * lane);
  }
  for (size_t i = 0; i < kCount; i += kPerRegister<Stored>) {
    const auto kept = read_register<int16_t>(from + i) &
                      (byte >= static_cast<int16_t>((blank - i) * sizeof(Stored)));
    memcpy(to + i, &kept, sizeof(kept));
  }
  return to;
}

// Rows must be at least a step long.
template <class Row>
struct Pieces {
  static constexpr int64_t kStep = kScanStep<Row>;

  Row rest{};  // the current piece, and what follows it in its row
  int64_t length = 0;
  int64_t next_row = 0;
  const Batch& batch;

  // Returns false after the last piece. The last step of a row may lie in `last_a` and `last_b`.
  [[gnu::always_inline]] bool advance(int64_t longest, typename Row::A (&last_a)[kStep],
                                      typename Row::B (&last_b)[kStep]) {
    rest.skip(length);
    while (rest.count == 0) {
      if (next_row == batch.rows) {
        return false;
      }
      rest = Row(batch, next_row++);
      if (rest.is_left_out()) {
        rest.pass_over();
        rest.count = 0;
      }
    }
    if (rest.count < kStep) [[unlikely]] {
      // It reaches back over pairs that are counted already.
      const int64_t counted = kStep - rest.count;
      rest.skip(-counted);
      rest.a = blank_start(rest.a, counted, last_a);
      rest.b = blank_start(rest.b, counted, last_b);
    }
    length = smaller(rest.count & -kStep, longest);
    batch.prefetch_entries(batch.columns - rest.count, length);
    return true;
  }
};
