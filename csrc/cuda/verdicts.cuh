// The folds of allclose and isclose.
#pragma once

#include "cuda/screen.cuh"
#include "cuda/tuning.h"

namespace torchclose::cuda {

template <class Value>
TORCHCLOSE_RARE bool is_close_by_rule(Value a, Value b, Tolerance tolerance, double atol) {
  return is_close(a, b, tolerance, atol);
}

struct AllCloseArguments {
  ScreenTolerance tolerance;
  bool* result;
  // The only block of the only launch writes the result. Otherwise the result starts true, and
  // blocks only ever store false.
  bool is_alone;
};

template <class Lane>
class AllCloseFold {
 public:
  using Arguments = AllCloseArguments;
  static constexpr int kDenseResidentBlocks = kDenseVerdictResidentBlocks;
  static constexpr int kStridedResidentBlocks = kResidentBlocks;
  static constexpr bool kHasKernelPerDtype = true;
  static constexpr bool kTakesSample = false;

  const Screen<Lane> screen;

  __device__ explicit AllCloseFold(const Arguments& arguments)
      : screen(arguments.tolerance), arguments_(arguments) {}

  __device__ __forceinline__ bool proceed(int step) const {
    if (arguments_.is_alone || step % kStepsPerPoll != 0) {
      return true;
    }
    return __syncthreads_or(missed_ || (threadIdx.x == 0 && !load_relaxed(arguments_.result))) == 0;
  }

  template <int kCount>
  __device__ __forceinline__ bool try_add(const Pairs<Lane, kCount>& pairs) const {
    bool close = screen.applies_to(pairs);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      close &= screen.proves_close(pairs.a[i], pairs.b[i], pairs.atol[i]);
    }
    return close | missed_;
  }

  template <class Value>
  __device__ __forceinline__ void add(Value a, Value b, double atol, int64_t /*out*/) {
    missed_ = missed_ || !is_close_by_rule(a, b, arguments_.tolerance.exact, atol);
  }

  __device__ __forceinline__ void finish() const {
    const bool block_missed = __syncthreads_or(missed_) != 0;
    if (threadIdx.x == 0 && (block_missed || arguments_.is_alone)) {
      store_relaxed(arguments_.result, !block_missed);
    }
  }

 private:
  const Arguments& arguments_;
  bool missed_ = false;
};

struct MaskArguments {
  ScreenTolerance tolerance;
  bool* mask;
};

template <class Lane>
class MaskFold {
 public:
  using Arguments = MaskArguments;
  static constexpr int kDenseResidentBlocks = kDenseVerdictResidentBlocks;
  static constexpr int kStridedResidentBlocks = kResidentBlocks;
  static constexpr bool kHasKernelPerDtype = true;
  static constexpr bool kTakesSample = false;

  const Screen<Lane> screen;

  __device__ explicit MaskFold(const Arguments& arguments)
      : screen(arguments.tolerance), arguments_(arguments) {}

  __device__ __forceinline__ static bool proceed(int /*step*/) { return true; }

  // Stores even an undecided pack, whose selected pairs add() then overwrites.
  template <int kCount>
  __device__ __forceinline__ bool try_add(const Pairs<Lane, kCount>& pairs) const {
    struct alignas(kCount) Bools {
      bool close[kCount];
    } bools;
    bool decided = screen.applies_to(pairs);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto verdict = screen.judge(pairs.a[i], pairs.b[i], pairs.atol[i]);
      bools.close[i] = verdict.close | ((pairs.selected >> i & 1) == 0);
      decided &= verdict.decided;
    }
    bool* mask = arguments_.mask;
    if (pairs.present == pairs.kAll && pairs.out_stride == 1 &&
        reinterpret_cast<uintptr_t>(mask + pairs.out) % kCount == 0) {
      *reinterpret_cast<Bools*>(mask + pairs.out) = bools;
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if ((pairs.present >> i & 1) != 0) {
          mask[pairs.out + i * pairs.out_stride] = bools.close[i];
        }
      }
    }
    return decided;
  }

  template <class Value>
  __device__ __forceinline__ void add(Value a, Value b, double atol, int64_t out) const {
    arguments_.mask[out] = is_close_by_rule(a, b, arguments_.tolerance.exact, atol);
  }

  __device__ __forceinline__ static void finish() {}

 private:
  const Arguments& arguments_;
};

}  // namespace torchclose::cuda
