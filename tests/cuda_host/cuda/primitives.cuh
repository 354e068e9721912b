// Stands in for csrc/cuda/primitives.cuh and for CUDA's built-ins. A block's threads are real
// threads, so that ThreadSanitizer sees a missing barrier. Blocks run one after another.
#pragma once

#include <atomic>
#include <cmath>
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
inline std::atomic<int64_t> declined_pairs = 0;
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

inline void note_declined_pair() {
  stand_in::declined_pairs.fetch_add(1, std::memory_order_relaxed);
}

inline uint4 load_16_bytes(const uint4* address) {
  stand_in::require(reinterpret_cast<uintptr_t>(address) % 16 == 0, "misaligned 16-byte load");
  uint4 words{};
  __builtin_memcpy(&words, address, sizeof(words));
  return words;
}

inline int count_bits(uint32_t bits) { return __builtin_popcount(bits); }

inline uint32_t distance_32(int64_t x, int64_t y) { return std::abs(x - y); }

// A long double holds every value that these take.
inline float float_below(long double x) {
  const auto nearest = static_cast<float>(x);
  return nearest > x ? std::nextafter(nearest, -INFINITY) : nearest;
}

inline float float_above(long double x) { return -float_below(-x); }

// Errs to either side, by nearly as much as a GPU may.
inline float rough_sqrt(float x) {
  const float root = x < 0x1p-126F ? 0 : std::sqrt(x);
  return root * (__builtin_parity(__builtin_bit_cast(uint32_t, x)) ? 1 + 0x1p-23F : 1 - 0x1p-23F);
}

inline uint32_t choose_bytes(uint32_t low, uint32_t high, uint32_t choice) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t chosen = 0;
  for (int i = 0; i < 4; ++i) {
    chosen |= static_cast<uint32_t>(bytes >> (8 * (choice >> (4 * i) & 7)) & 0xff) << (8 * i);
  }
  return chosen;
}

template <int kPower>
uint32_t scale_halves(uint32_t halves) {
  const auto scale = [](uint32_t half) -> uint32_t {
    const int exponent = static_cast<int>(half >> 10 & 31);
    if (exponent == 31) {
      return half;
    }
    // The size in least subnormals, and then back.
    uint64_t size = exponent == 0 ? half & 1023 : uint64_t{1024 + (half & 1023)} << (exponent - 1);
    size = size << (1 + kPower) >> 1;
    uint32_t shift = 0;
    for (; size >> shift >= 2048; ++shift) {
    }
    return (half & 0x8000) | ((shift << 10) + static_cast<uint32_t>(size >> shift));
  };
  return scale(halves >> 16) << 16 | scale(halves & 0xffff);
}

// The build with ThreadSanitizer stands for the cards that decode float8, and the other for those
// that cannot.
#ifdef __SANITIZE_THREAD__
#define TORCHCLOSE_HAS_FLOAT8_HARDWARE
inline uint32_t halves_of_e4m3(uint16_t two) {
  const auto half = [](uint32_t byte) -> uint32_t {
    const uint32_t size = byte & 0x7f;
    return size == 0x7f ? 0x7fff : (byte & 0x80) << 8 | scale_halves<8>(size << 7);
  };
  return half(two >> 8) << 16 | half(two & 0xff);
}
#endif

inline bool load_relaxed(const bool* flag) { return __atomic_load_n(flag, __ATOMIC_RELAXED); }

inline void store_relaxed(bool* flag, bool value) {
  std::atomic_ref(*flag).store(value, std::memory_order_relaxed);
}

inline void atomic_increment(uint32_t* count) {
  std::atomic_ref(*count).fetch_add(1, std::memory_order_relaxed);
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
