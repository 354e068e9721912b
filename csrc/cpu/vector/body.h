// The vector code. An instruction set's file includes this inside its own namespace, under its
// target pragma, after cpu/kernels.h and its primitives. Nothing here may include a header that is
// shared with other files: a copy of an inline function compiled for AVX-512 could be linked into
// baseline code.
//
// The primitives: the vector types Floats and Doubles, and load_floats, lane_bits, vmax, vmin,
// vsqrt, multiply_add, multiply_subtract, kIsFused, to_doubles, to_floats, deinterleave and
// leave_vector_code. A set may also have nearest_halves(Floats, Floats), which rounds two registers
// to one of float16, in order and with ties to even.
#pragma once

// clang-format off
#include "cpu/vector/lanes.h"
#include "cpu/vector/unpack.h"
#include "cpu/vector/widen.h"
#include "cpu/vector/atols.h"
#include "cpu/vector/row.h"
#include "cpu/vector/neighbours.h"
#include "cpu/vector/screen.h"
#include "cpu/vector/by_rule.h"
#include "cpu/vector/verdicts.h"
#include "cpu/vector/pieces.h"
#include "cpu/vector/ratios.h"
#include "cpu/vector/lines.h"
#include "cpu/vector/ulps.h"
#include "cpu/vector/sums.h"
#include "cpu/vector/scan.h"
#include "cpu/vector/statistics.h"
#include "cpu/vector/profile_lanes.h"
#include "cpu/vector/profile.h"
#include "cpu/vector/accuracy_lanes.h"
#include "cpu/vector/accuracy_row.h"
#include "cpu/vector/accuracy.h"
// clang-format on

template <class Row>
inline constexpr Kernels::Folds kFolds{
    all_close<Row>, write_verdicts<Row>, add_to_record<Row>,
    read_atols<std::conditional_t<Row::kPerPair, typename Row::T, double>>};

template <class Value, class A, class B>
Kernels kernels_reading() {
  return {kFolds<Row<Value, A, B, false>>, kFolds<Row<Value, A, B, true>>, nullptr, count_selected,
          copy_selected<A, B>};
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
