// The folds of allclose and isclose.
#pragma once

#include "core/rule.h"
#include "cuda/dense.cuh"

namespace torchclose::cuda {

// Judges a pack without a branch. Returns false if some pair needs the whole rule.
template <class A, class B, int kCount>
__device__ __forceinline__ bool judge_pack(const Pack<A, kCount>& a, const Pack<B, kCount>& b,
                                           Tolerance tolerance, bool (&close)[kCount]) {
  using Value = ArithmeticOf<A, B>;
  bool decided = true;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const Value x = widen<Value>(a.elements[i]);
    const Value y = widen<Value>(b.elements[i]);
    const auto gap = measure(x, y, tolerance.symmetric);
    const auto limit = bound(gap.scale, tolerance);
    const bool equal = is_equal(x, y);  // keeps the infinities of attention masks on this path
    close[i] = equal | within(gap, limit);
    decided &= equal | is_ordinary(gap, limit);
  }
  return decided;
}

class AllCloseFold {
 public:
  static constexpr int kLoads = kVerdictLoads;
  static constexpr int kResidentBlocks = kVerdictResidentBlocks;
  static constexpr bool kHasKernelPerDtype = true;

  struct Arguments {
    Tolerance tolerance;
    bool* result;
    // The only block of the only launch writes the result. Otherwise the result starts true, and
    // blocks only ever store false.
    bool is_alone;
  };

  __device__ explicit AllCloseFold(const Arguments& arguments) : arguments_(arguments) {}

  __device__ __forceinline__ bool proceed(int step) const {
    if (arguments_.is_alone || step % kStepsPerPoll != 0) {
      return true;
    }
    return __syncthreads_or(missed_ || (threadIdx.x == 0 && !load_relaxed(arguments_.result))) == 0;
  }

  template <class Value>
  __device__ __forceinline__ void add(Value a, Value b, int64_t /*out*/) {
    missed_ |= !is_close(a, b, arguments_.tolerance);
  }

  template <class A, class B, int kCount>
  __device__ __forceinline__ bool try_add(const Pack<A, kCount>& a, const Pack<B, kCount>& b,
                                          int64_t /*out*/) {
    bool close[kCount];
    const bool decided = judge_pack(a, b, arguments_.tolerance, close);
    bool all = true;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      all &= close[i];
    }
    missed_ |= decided & !all;
    return decided;
  }

  __device__ __forceinline__ void finish() const {
    const bool block_missed = __syncthreads_or(missed_) != 0;
    if (threadIdx.x == 0 && (block_missed || arguments_.is_alone)) {
      store_relaxed(arguments_.result, !block_missed);
    }
  }

 private:
  const Arguments arguments_;
  bool missed_ = false;
};

class MaskFold {
 public:
  static constexpr int kLoads = kVerdictLoads;
  static constexpr int kResidentBlocks = kVerdictResidentBlocks;
  static constexpr bool kHasKernelPerDtype = true;

  struct Arguments {
    Tolerance tolerance;
    bool* mask;
  };

  __device__ explicit MaskFold(const Arguments& arguments) : arguments_(arguments) {}

  __device__ __forceinline__ static bool proceed(int /*step*/) { return true; }

  template <class Value>
  __device__ __forceinline__ void add(Value a, Value b, int64_t out) const {
    arguments_.mask[out] = is_close(a, b, arguments_.tolerance);
  }

  // Stores even an undecided pack, which add() then overwrites.
  template <class A, class B, int kCount>
  __device__ __forceinline__ bool try_add(const Pack<A, kCount>& a, const Pack<B, kCount>& b,
                                          int64_t out) const {
    struct alignas(kCount) Bools {
      bool close[kCount];
    } bools;
    const bool decided = judge_pack(a, b, arguments_.tolerance, bools.close);
    bool* to = arguments_.mask + out;
    if (reinterpret_cast<uintptr_t>(to) % kCount == 0) {
      *reinterpret_cast<Bools*>(to) = bools;
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        to[i] = bools.close[i];
      }
    }
    return decided;
  }

  __device__ __forceinline__ static void finish() {}

 private:
  const Arguments arguments_;
};

}  // namespace torchclose::cuda
