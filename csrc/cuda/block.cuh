// Merges one value of each thread of a block.
#pragma once

#include "core/numeric.h"
#include "cuda/primitives.cuh"
#include "cuda/tuning.h"

namespace torchclose::cuda {

// One for each thread.
template <class T>
__device__ __forceinline__ T* block_slots() {
  __shared__ T slots[kThreads];
  return slots;
}

template <class T>
TORCHCLOSE_RARE void merge_into(T* slot, const T* other) {
  slot->merge(*other);
}

// By the whole block, into the first slot. The order is fixed, so sums are reproducible.
template <class T>
__device__ __forceinline__ void merge_block_slots() {
  T* own = block_slots<T>() + threadIdx.x;
#pragma unroll 1
  for (unsigned half = blockDim.x / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) {
      merge_into(own, own + half);
    }
  }
}

// By the whole block. Only the first thread may read the result.
template <class T>
__device__ __forceinline__ const T& merge_all(const T* values, int count) {
  T merged = T::empty();
  for (int i = static_cast<int>(threadIdx.x); i < count; i += static_cast<int>(blockDim.x)) {
    merged.merge(values[i]);
  }
  block_slots<T>()[threadIdx.x] = merged;
  merge_block_slots<T>();
  return *block_slots<T>();
}

}  // namespace torchclose::cuda
