// The few floating-point tools that host and device code share.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#ifdef __CUDACC__
#define TORCHCLOSE_INLINE __host__ __device__ __forceinline__
#define TORCHCLOSE_RARE __host__ __device__ __noinline__ inline
#else
#define TORCHCLOSE_INLINE [[gnu::always_inline]] inline
#define TORCHCLOSE_RARE [[gnu::noinline]] inline
#endif

namespace torchclose {

template <class T>
inline constexpr T kInfinity = std::numeric_limits<T>::infinity();

template <class T>
inline constexpr T kLargest = std::numeric_limits<T>::max();

template <class T>
inline constexpr T kEpsilon = std::numeric_limits<T>::epsilon();

template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

// std::bit_cast is not callable on the device.
template <class To, class From>
TORCHCLOSE_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
TORCHCLOSE_INLINE Bits<T> to_bits(T x) {
  return bit_cast<Bits<T>>(x);
}

// By value, unlike std::max, so that device code can pass constants. A NaN `x` gives `y`.
template <class T>
TORCHCLOSE_INLINE T larger(T x, T y) {
  return x > y ? x : y;
}

template <class T>
TORCHCLOSE_INLINE T smaller(T x, T y) {
  return x < y ? x : y;
}

TORCHCLOSE_INLINE int64_t divide_up(int64_t count, int64_t step) {
  return (count + step - 1) / step;
}

}  // namespace torchclose
