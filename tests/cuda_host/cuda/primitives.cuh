// Stands in for csrc/cuda/primitives.cuh and for CUDA's built-ins. A block's threads are real
// threads, so that ThreadSanitizer sees a missing barrier. Blocks run one after another.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <vector>

// NOLINTBEGIN(bugprone-reserved-identifier): CUDA's own names
#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

namespace stand_in {

struct Dim3 {
  unsigned x;
};

inline void require(bool condition, const char* fault) {
  if (!condition) {
    fprintf(stderr, "CUDA stand-in: %s\n", fault);
    abort();
  }
}

class Barrier {
 public:
  // Waits for all threads, and returns whether any voted true.
  bool arrive(unsigned threads, bool vote, bool has_returned) {
    std::unique_lock lock(mutex_);
    require(waiting_ == 0 || has_returned == have_returned_, "some threads skipped a barrier");
    have_returned_ = has_returned;
    any_ |= vote;
    if (++waiting_ == threads) {
      result_ = any_;
      any_ = false;
      waiting_ = 0;
      ++round_;
      released_.notify_all();
    } else {
      released_.wait(lock, [&, round = round_] { return round_ != round; });
    }
    return result_;
  }

 private:
  std::mutex mutex_;
  std::condition_variable released_;
  unsigned waiting_ = 0, round_ = 0;
  bool any_ = false, result_ = false, have_returned_ = false;
};

inline Barrier barrier;
inline int launches = 0;
// If not 0, only so many of a grid's last blocks run: enough to reach the end of a huge input.
inline int last_blocks_only = 0;

}  // namespace stand_in

inline thread_local stand_in::Dim3 threadIdx, blockIdx;
inline stand_in::Dim3 blockDim, gridDim;

inline int __syncthreads_or(bool vote) {
  return stand_in::barrier.arrive(blockDim.x, vote, false) ? 1 : 0;
}
inline void __syncthreads() { __syncthreads_or(false); }
// NOLINTEND(bugprone-reserved-identifier)

namespace torchclose::cuda {

template <class... Arguments>
void launch(void (*kernel)(Arguments...), int blocks, int threads, void* /*stream*/,
            Arguments... arguments) {
  // NOLINTNEXTLINE(bugprone-sizeof-expression): some arguments are pointers
  static_assert((sizeof(Arguments) + ...) <= 4096, "CUDA's limit on a kernel's arguments");
  stand_in::require(blocks > 0 && threads > 0 && threads <= 1024, "invalid launch");
  ++stand_in::launches;
  gridDim.x = blocks;
  blockDim.x = threads;
  const int only = stand_in::last_blocks_only;
  const int first = only > 0 && blocks > only ? blocks - only : 0;
  std::vector<std::jthread> block;
  block.reserve(threads);
  for (int thread = 0; thread < threads; ++thread) {
    block.emplace_back([=] {
      threadIdx.x = thread;
      // Backwards, since nothing may count on the order of blocks.
      for (int index = blocks - 1; index >= first; --index) {
        blockIdx.x = index;
        kernel(arguments...);
        stand_in::barrier.arrive(threads, false, true);
      }
    });
  }
}

inline uint4 load_16_bytes(const uint4* address) {
  stand_in::require(reinterpret_cast<uintptr_t>(address) % 16 == 0, "misaligned 16-byte load");
  uint4 words{};
  __builtin_memcpy(&words, address, sizeof(words));
  return words;
}

inline bool load_relaxed(const bool* flag) { return __atomic_load_n(flag, __ATOMIC_RELAXED); }

inline void store_relaxed(bool* flag, bool value) {
  std::atomic_ref(*flag).store(value, std::memory_order_relaxed);
}

inline void atomic_add(double* total, double value) {
  std::atomic_ref(*total).fetch_add(value, std::memory_order_relaxed);
}

inline void atomic_max(double* most, double value) {
  stand_in::require(value >= 0, "atomic_max of a negative value or NaN");
  const std::atomic_ref shared(*most);
  double seen = shared.load(std::memory_order_relaxed);
  while (seen < value && !shared.compare_exchange_weak(seen, value, std::memory_order_relaxed)) {
  }
}

}  // namespace torchclose::cuda
