// The vector code. An instruction set's file includes this inside its own namespace, under its
// target pragma, after cpu/kernels.h and its primitives. Nothing here may include a header that is
// shared with other files: a copy of an inline function compiled for AVX-512 could be linked into
// baseline code.
//
// The primitives: the vector types Floats and Doubles, and load_floats, lane_bits, vmax, vmin,
// vsqrt, multiply_add, multiply_subtract, kIsFused, to_doubles, to_floats, deinterleave and
// leave_vector_code.
#pragma once

// clang-format off
#include "cpu/vector/lanes.h"
#include "cpu/vector/unpack.h"
#include "cpu/vector/atols.h"
#include "cpu/vector/row.h"
#include "cpu/vector/neighbours.h"
#include "cpu/vector/screen.h"
#include "cpu/vector/verdicts.h"
#include "cpu/vector/pieces.h"
#include "cpu/vector/ratios.h"
#include "cpu/vector/scan.h"
#include "cpu/vector/statistics.h"
// clang-format on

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

// NOLINTNEXTLINE(misc-definitions-in-headers): once in each instruction set's namespace
void widen_atols(const void* entries, DType dtype, int64_t count, double* atols) {
  visit_dtype(dtype, [&]<class Stored>(Stored) {
    if constexpr (is_real_float(dtype_of(Stored{}))) {
      widen_all<double, Stored>(entries, count, atols);
    }
  });
}

template <class Row>
inline constexpr Kernels::Folds kFolds{all_close<Row>, write_verdicts<Row>, add_to_record<Row>};

template <class Value, class A, class B>
Kernels kernels_reading() {
  return {kFolds<Row<Value, A, B, false>>, kFolds<Row<Value, A, B, true>>, nullptr, widen_atols,
          mark_atols};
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

// NOLINTNEXTLINE(misc-definitions-in-headers): once in each instruction set's namespace
Kernels kernels_for(DType a, DType b) {
  Kernels kernels{};
  const bool is_common = visit_common_pair(a, b, [&]<class A, class B>(A, B) {
    kernels = kernels_reading<ArithmeticOf<A, B>, A, B>();
    kernels.screen = screen<A, B>;
  });
  if (!is_common) {
    visit_arithmetic(a, b, [&]<class Value>(Value) {
      kernels = kernels_reading<Value, Value, Value>();
      kernels.widen_a = widener<Value>(a);
      kernels.widen_b = widener<Value>(b);
      kernels.value_size = sizeof(Value);
    });
    visit_dtype(a, [&]<class A>(A) {
      if constexpr (kCanScreen<A>) {
        kernels.screen = a == b ? screen<A, A> : nullptr;
      }
    });
  }
  return kernels;
}

// These need the wideners.
// clang-format off
#include "cpu/vector/profile_lanes.h"
#include "cpu/vector/profile.h"
// clang-format on
