// One row of a batch, as the kernels read it.
#pragma once

// Rounds to the arithmetic type, as the rule does with a scalar atol.
template <class T>
[[gnu::always_inline]] inline Vector<T> load_atols(const double* from) {
  if constexpr (std::is_same_v<T, double>) {
    return read_register<double>(from);
  } else {
    return to_floats(read_register<double>(from), read_register<double>(from + kLanes<double>));
  }
}

template <class Value, class Lanes>
[[gnu::always_inline]] inline Lanes zero_unless(Mask<Real<Value>> keep, Lanes x) {
  if constexpr (kIsComplex<Value>) {
    return {zero_unless<double>(keep, x.real), zero_unless<double>(keep, x.imag)};
  } else if constexpr (std::is_same_v<Value, Integer>) {
    return {zero_unless<double>(keep, x.high), zero_unless<double>(keep, x.low)};
  } else {
    return (Lanes)((Mask<Value>)x & keep);
  }
}

template <class Arithmetic, class StoredA, class StoredB, bool kHasAtolPerPair>
struct Row {
  using A = StoredA;
  using B = StoredB;
  using Value = Arithmetic;
  using T = Real<Value>;
  static constexpr bool kPerPair = kHasAtolPerPair;

  const A* a;
  const B* b;
  const double* atols;
  int64_t count;
  Vector<T> shared_atol;

  Row() = default;

  [[gnu::always_inline]] Row(const Batch& batch, int64_t row)
      : a(static_cast<const A*>(batch.a) + row * batch.columns),
        b(static_cast<const B*>(batch.b) + row * batch.columns),
        atols(batch.atols + row),
        count(batch.columns),
        shared_atol(splat(static_cast<T>(*atols))) {}

  // The row without its first `skipped` pairs.
  [[gnu::always_inline]] Row from(int64_t skipped) const {
    Row rest = *this;
    rest.a += skipped;
    rest.b += skipped;
    rest.atols += kPerPair ? skipped : 0;
    rest.count -= skipped;
    return rest;
  }

  [[gnu::always_inline]] bool is_left_out() const { return !kPerPair && *atols < 0; }

  [[gnu::always_inline]] bool is_invalid() const { return !kPerPair && std::isnan(*atols); }

  [[gnu::always_inline]] Vector<T> atol_lanes(int64_t i) const {
    return kPerPair ? load_atols<T>(atols + i) : shared_atol;
  }

  // For pairs that come from values(): the zeros of one that is left out must not exceed it.
  [[gnu::always_inline]] Vector<T> bounding_atol(int64_t i) const {
    return kPerPair ? vabs(atol_lanes(i)) : shared_atol;
  }

  // The lanes that have a valid atol, given that the row as a whole has.
  [[gnu::always_inline]] Mask<T> selected(int64_t i) const {
    return kPerPair ? atol_lanes(i) >= 0 : ~Mask<T>{};
  }

  // Pairs that are left out come as zeros, which add nothing to a count, a maximum or a sum.
  template <class Stored>
  [[gnu::always_inline]] auto values(const Stored* side, int64_t i) const {
    return zero_unless<Value>(selected(i), load<Value>(side + i));
  }

  [[gnu::always_inline]] void prefetch(int64_t i, int64_t length) const {
    prefetch_ahead(a + i, length);
    prefetch_ahead(b + i, length);
  }

  // A row that is passed over must still ask for the lines of the rows that follow it.
  [[gnu::always_inline]] void pass_over() const {
    const int64_t length =
        smaller<int64_t>(count, kPrefetchDistance / smaller(sizeof(A), sizeof(B)));
    prefetch(count - length, length);
  }
};
