// One row of a batch, as the kernels read it.
#pragma once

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
  const T* atols;  // with kPerPair
  double atol;     // without
  int64_t count;
  uintptr_t a_lead, b_lead;
  Vector<T> shared_atol;

  Row() = default;

  [[gnu::always_inline]] Row(const Batch& batch, int64_t row)
      : a(static_cast<const A*>(batch.a) + row * batch.columns),
        b(static_cast<const B*>(batch.b) + row * batch.columns),
        atols(batch.atols_as<T>()),
        atol(kPerPair ? 0 : batch.atols[row]),
        count(batch.columns),
        a_lead(batch.a_lead),
        b_lead(batch.b_lead),
        shared_atol(splat(static_cast<T>(atol))) {}

  [[gnu::always_inline]] void skip(int64_t pairs) {
    a += pairs;
    b += pairs;
    atols += kPerPair ? pairs : 0;
    count -= pairs;
  }

  [[gnu::always_inline]] bool is_left_out() const { return !kPerPair && atol < 0; }

  [[gnu::always_inline]] bool is_invalid() const { return !kPerPair && std::isnan(atol); }

  [[gnu::always_inline]] Vector<T> atol_lanes(int64_t i) const {
    return kPerPair ? read_register<T>(atols + i) : shared_atol;
  }

  [[gnu::always_inline]] void prefetch(int64_t i, int64_t length) const {
    prefetch_ahead(a + i, length, a_lead);
    prefetch_ahead(b + i, length, b_lead);
  }

  // A row that is passed over must still ask for the lines of the rows that follow it.
  [[gnu::always_inline]] void pass_over() const {
    const int64_t length =
        smaller<int64_t>(count, kPrefetchDistance / smaller(sizeof(A), sizeof(B)));
    prefetch(count - length, length);
  }
};
