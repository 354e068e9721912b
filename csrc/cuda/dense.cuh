// The walk over two contiguous operands of known dtypes, in 16-byte loads.
//
// A Fold<Lane> is one thread's state. It is built from its Arguments, and has:
//   screen                  its Screen<Lane>
//   proceed(step)           before each step, by the whole block; false ends the walk
//   try_add(pairs)          a pack of Pairs; false sends the selected ones to add() instead
//   add(a, b, atol, out)    one pair of values, by the whole rule
//   finish()                last, by the whole block
//   end_sample()            if it has kTakesSample: by the whole block, after add() has met a few
//                           pairs that it will meet again
#pragma once

#include "cuda/screen.cuh"
#include "cuda/tuning.h"

namespace torchclose::cuda {

// The narrower operand takes one load for a pack.
template <class A, class B>
inline constexpr int kPackCount = 16 / (sizeof(A) < sizeof(B) ? sizeof(A) : sizeof(B));

// Only real floats come in pairs of two dtypes.
template <class A, class B>
using LaneOf = std::conditional_t<
    is_integer(dtype_of(A{})), std::conditional_t<sizeof(A) <= 2, SmallInteger, A>,
    std::conditional_t<kIsComplex<A> && sizeof(A) <= 8, ComplexOf<float>, ArithmeticOf<A, B>>>;

template <class Stored>
inline constexpr Range kRangeOf =
    std::is_same_v<Stored, Half>                                           ? Range::kNarrow
    : std::is_floating_point_v<Stored> || std::is_same_v<Stored, BFloat16> ? Range::kFull
                                                                           : Range::kUnknown;

template <class A, class B>
struct Dense {
  const A* a;
  const B* b;
  int64_t numel;
  int64_t head;  // elements before both operands are aligned
};

template <class Fold, class A, class B>
__global__ void __launch_bounds__(kThreads, Fold::kDenseResidentBlocks)
    walk_dense(const Dense<A, B> dense,
               const __grid_constant__ typename Fold::Arguments arguments) {
  using Value = ArithmeticOf<A, B>;
  constexpr int kCount = kPackCount<A, B>;
  using PackA = Pack<kCount * sizeof(A)>;
  using PackB = Pack<kCount * sizeof(B)>;
  Fold fold(arguments);
  const auto try_add = [&](const PackA& a, const PackB& b, int64_t at) {
    Pairs<LaneOf<A, B>, kCount> pairs;
    pairs.are_faithful = unpack<A>(a, pairs.a);
    pairs.are_faithful &= unpack<B>(b, pairs.b);
    pairs.range = kRangeOf<A> == kRangeOf<B> ? kRangeOf<A> : Range::kUnknown;
    pairs.out = at;
#pragma unroll
    for (auto& atol : pairs.atol) {
      atol = fold.screen.atol();
    }
    return fold.try_add(pairs);
  };
  const auto add = [&](int64_t i) {
    note_declined_pair();
    fold.add(widen<Value>(dense.a[i]), widen<Value>(dense.b[i]), arguments.tolerance.exact.atol, i);
  };
  const auto add_pack = [&](int64_t at) {
#pragma unroll 1
    for (int i = 0; i < kCount; ++i) {
      add(at + i);
    }
  };

  // Whole steps need no bounds checks.
  const int stride = static_cast<int>(blockDim.x) * kCount;
  const int64_t step_size = int64_t{stride} * kDenseLoads;
  int64_t start = dense.head + blockIdx.x * step_size;
  if constexpr (Fold::kTakesSample) {
    if (start + stride < dense.numel) {
#pragma unroll 1
      for (int k = 0; k < kDenseLoads; k += kDenseLoads / kDenseSamples) {
        add(smaller(start + int64_t{threadIdx.x} * kCount + int64_t{k} * stride, dense.numel - 1));
      }
      fold.end_sample();
    }
  }
  bool going = true;
  for (int step = 0; start + step_size <= dense.numel && (going = fold.proceed(step));
       ++step, start += gridDim.x * step_size) {
    const int64_t first = start + int64_t{threadIdx.x} * kCount;
    PackA a[kDenseLoads];
    PackB b[kDenseLoads];
#pragma unroll
    for (int k = 0; k < kDenseLoads; ++k) {
      a[k].load(dense.a + first + int64_t{k} * stride);
      b[k].load(dense.b + first + int64_t{k} * stride);
    }
    // No branch comes between the packs, so that all their loads are issued first.
    unsigned declined = 0;
#pragma unroll
    for (int k = 0; k < kDenseLoads; ++k) {
      declined |= try_add(a[k], b[k], first + int64_t{k} * stride) ? 0U : 1U << k;
    }
#pragma unroll 1
    for (; declined != 0; declined &= declined - 1) {
      add_pack(first + int64_t{count_bits((declined - 1) & ~declined)} * stride);
    }
  }

  // The whole grid shares what is left: the packs of a partial step, then the two ragged ends.
  if (going) {
    const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
    const int64_t threads = int64_t{gridDim.x} * blockDim.x;
    const int64_t aligned = dense.numel - dense.head;
    const int64_t tail = dense.numel - aligned % kCount;
#pragma unroll 1
    for (int64_t at = dense.numel - (aligned & (step_size - 1)) + thread * kCount; at < tail;
         at += threads * kCount) {
      PackA a;
      PackB b;
      a.load(dense.a + at);
      b.load(dense.b + at);
      if (!try_add(a, b, at)) {
        add_pack(at);
      }
    }
#pragma unroll 1
    for (int64_t i = thread; i < dense.head + (dense.numel - tail); i += threads) {
      add(i < dense.head ? i : tail + (i - dense.head));
    }
  }
  fold.finish();
}

}  // namespace torchclose::cuda
