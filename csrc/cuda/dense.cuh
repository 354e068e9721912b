// The walk over two contiguous operands, in 16-byte loads.
//
// A Fold is one thread's state. It is built from its Fold::Arguments, and has:
//   proceed(step)        before each step, by the whole block; false ends the walk
//   add(a, b, out)       one pair of values
//   try_add(a, b, out)   a Pack of each; false sends its pairs to add() instead
//   finish()             last, by the whole block
#pragma once

#include "core/load.h"
#include "cuda/primitives.cuh"
#include "cuda/tuning.h"

namespace torchclose::cuda {

template <class Stored, int kCount>
struct Pack {
  Stored elements[kCount];

  __device__ __forceinline__ static Pack load(const Stored* from) {
    uint4 words[sizeof(Pack) / 16];
#pragma unroll
    for (size_t i = 0; i < sizeof(Pack) / 16; ++i) {
      words[i] = load_16_bytes(reinterpret_cast<const uint4*>(from) + i);
    }
    Pack pack;
    memcpy(&pack, words, sizeof(pack));
    return pack;
  }
};

// The narrower operand takes one load for a pack.
template <class A, class B>
inline constexpr int kPackCount = 16 / (sizeof(A) < sizeof(B) ? sizeof(A) : sizeof(B));

template <class A, class B>
struct Dense {
  const A* a;
  const B* b;
  int64_t numel;
  int64_t head;  // elements before both operands are aligned
};

template <class Fold, class A, class B>
__global__ void __launch_bounds__(kThreads,
                                  kResidentBlocks<Fold, ArithmeticOf<A, B>, kPackCount<A, B>>)
    walk_dense(const Dense<A, B> dense, const typename Fold::Arguments arguments) {
  using Value = ArithmeticOf<A, B>;
  constexpr int kCount = kPackCount<A, B>;
  constexpr int kLoads = Fold::kLoads;
  Fold fold(arguments);
  const auto add_each = [&](int64_t begin, int64_t end, int64_t stride) {
#pragma unroll 1
    for (int64_t i = begin; i < end; i += stride) {
      fold.add(widen<Value>(dense.a[i]), widen<Value>(dense.b[i]), i);
    }
  };

  // Whole steps need no bounds checks.
  const int64_t stride = int64_t{blockDim.x} * kCount;
  const int64_t step_size = stride * kLoads;
  int64_t start = dense.head + blockIdx.x * step_size;
  bool going = true;
  for (int step = 0; start + step_size <= dense.numel && (going = fold.proceed(step));
       ++step, start += gridDim.x * step_size) {
    const int64_t first = start + int64_t{threadIdx.x} * kCount;
    Pack<A, kCount> a[kLoads];
    Pack<B, kCount> b[kLoads];
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      a[k] = Pack<A, kCount>::load(dense.a + first + k * stride);
      b[k] = Pack<B, kCount>::load(dense.b + first + k * stride);
    }
    // No branch comes between the packs, so that all their loads are issued first.
    unsigned declined = 0;
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      declined |= fold.try_add(a[k], b[k], first + k * stride) ? 0U : 1U << k;
    }
#pragma unroll 1
    for (int64_t at = first; declined != 0; declined >>= 1, at += stride) {
      add_each(at, (declined & 1) != 0 ? at + kCount : at, 1);
    }
  }

  // The whole grid shares what is left: the packs of a partial step, then the two ragged ends.
  if (going) {
    const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
    const int64_t threads = int64_t{gridDim.x} * blockDim.x;
    const int64_t aligned = dense.numel - dense.head;
    const int64_t tail = dense.numel - aligned % kCount;
#pragma unroll 1
    for (int64_t at = dense.numel - aligned % step_size + thread * kCount; at < tail;
         at += threads * kCount) {
      if (!fold.try_add(Pack<A, kCount>::load(dense.a + at), Pack<B, kCount>::load(dense.b + at),
                        at)) {
        add_each(at, at + kCount, 1);
      }
    }
    add_each(thread, dense.head, threads);
    add_each(tail + thread, dense.numel, threads);
  }
  fold.finish();
}

}  // namespace torchclose::cuda
