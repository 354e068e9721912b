// Copies elements of any dtype into their arithmetic type.
#pragma once

template <class Value, class Stored>
void widen_all(const void* elements, int64_t count, void* values) {
  const Stored* __restrict from = static_cast<const Stored*>(elements);
  Value* __restrict to = static_cast<Value*>(values);
  int64_t i = 0;
  if constexpr (std::is_same_v<Value, float> && std::is_same_v<Stored, Half>) {
    for (; i + kLanes<float> <= count; i += kLanes<float>) {
      const Floats lanes = load_floats(from + i);
      memcpy(to + i, &lanes, sizeof(lanes));
    }
  }
  for (; i < count; ++i) {
    to[i] = widen<Value>(from[i]);
  }
}

template <class Value>
Kernels::Widen widener(DType dtype) {
  return visit_dtype(dtype, []<class Stored>(Stored) -> Kernels::Widen {
    if constexpr (kWidensTo<Value, Stored> && !std::is_same_v<Value, Stored>) {
      return widen_all<Value, Stored>;
    } else {
      return nullptr;
    }
  });
}
