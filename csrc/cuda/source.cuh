// Operands whose dtype is known only at run time. They are fetched first and decoded later, so that
// several loads are in flight.
#pragma once

#include "core/problem.h"
#include "cuda/lanes.cuh"

namespace torchclose::cuda {

struct RawElement {
  uint64_t low, high;
};

template <class Value>
TORCHCLOSE_RARE Value decode_any(RawElement raw, DType dtype, bool conjugate, bool negate) {
  return visit_dtype(dtype, [&](auto stored) -> Value {
    if constexpr (kWidensTo<Value, decltype(stored)>) {
      memcpy(&stored, &raw, sizeof(stored));
      return widen<Value>(resolve(stored, conjugate, negate));
    } else {
      return {};
    }
  });
}

// Any dtype and any view. A scalar from the host travels in the kernel's arguments.
struct AnySource {
  using Raw = RawElement;

  const void* data;
  Raw scalar;
  int size;  // 0 for the scalar
  DType dtype;
  bool conjugate, negate;

  static AnySource of(const Operand& operand, int64_t origin) {
    AnySource source{nullptr, {}, 0, operand.dtype, operand.conjugate, operand.negate};
    if (operand.is_host_scalar) {
      memcpy(&source.scalar, operand.data, element_size(operand.dtype));
    } else {
      source.size = element_size(operand.dtype);
      source.data = static_cast<const char*>(operand.data) + origin * source.size;
    }
    return source;
  }

  __device__ __forceinline__ Raw fetch(int64_t offset) const {
    switch (size) {
      case 1:
        return {static_cast<const uint8_t*>(data)[offset], 0};
      case 2:
        return {static_cast<const uint16_t*>(data)[offset], 0};
      case 4:
        return {static_cast<const uint32_t*>(data)[offset], 0};
      case 8:
        return {static_cast<const uint64_t*>(data)[offset], 0};
      case 16:
        return static_cast<const Raw*>(data)[offset];
      default:
        return scalar;
    }
  }

  template <class Value>
  __device__ __forceinline__ Value decode(Raw raw) const {
    return decode_any<Value>(raw, dtype, conjugate, negate);
  }
};

// Spares the common dtypes a call.
template <class Value>
__device__ __forceinline__ Value decoded(const AnySource& source, RawElement raw) {
  if constexpr (std::is_floating_point_v<Value>) {
    if (!source.negate && source.dtype == DType::Float) {
      return bit_cast<float>(static_cast<uint32_t>(raw.low));
    }
    if (!source.negate && source.dtype == DType::BFloat16) {
      return value_of(BFloat16{static_cast<uint16_t>(raw.low)});
    }
    if (!source.negate && source.dtype == DType::Half) {
      return value_of(Half{static_cast<uint16_t>(raw.low)});
    }
  }
  return source.decode<Value>(raw);
}

inline constexpr int kAnyPackBytes = 32;
using AnyPack = Pack<kAnyPackBytes>;

// No element is wider than its lane.
template <class Lane>
inline constexpr int kAnyPackCount = kAnyPackBytes / sizeof(Lane);

// The elements of a pack lie `stride` apart. `offset` wraps if the first ones do not exist.
struct Run {
  uint32_t offset, stride;
  unsigned present;  // a bit for each that exists
};

// Gathered elements of 1 or 2 bytes have a word each at first. Shifting them together waits for
// their loads, so a walk issues the loads of all its packs before it closes any up. The first
// element of each word is in place, so closing up changes nothing in a pack that was loaded whole.
template <int kSize>
__device__ constexpr int spread_word(int i) {
  return kSize < 4 ? i * kSize / 4 + i * kSize % 4 * 2 : i * kSize / 4;
}

template <int kSize, int kCount>
__device__ __forceinline__ void close_up(AnyPack& pack) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    pack.words[i * kSize / 4] |= pack.words[spread_word<kSize>(i)] << (8 * (i * kSize % 4));
  }
}

template <class Element, int kCount>
__device__ __forceinline__ AnyPack fetch_run(const void* data, Run run) {
  constexpr int kBytes = sizeof(Element) * kCount;
  const auto* elements = static_cast<const Element*>(data);
  const uintptr_t address = reinterpret_cast<uintptr_t>(data) + run.offset * sizeof(Element);
  AnyPack pack{};
  if (kBytes >= 8 && run.stride == 1 && run.present == (1U << kCount) - 1 &&
      address % smaller(kBytes, 16) == 0) {
    if constexpr (kBytes == 8) {
      const uint64_t whole = *reinterpret_cast<const uint64_t*>(elements + run.offset);
      memcpy(pack.words, &whole, sizeof(whole));
    } else {
      pack.load<kBytes>(elements + run.offset);
    }
    return pack;
  }
  using Held = std::conditional_t<(sizeof(Element) < 4), uint32_t, Element>;
#pragma unroll
  for (uint32_t i = 0; i < kCount; ++i) {
    const Held element =
        (run.present >> i & 1) != 0 ? Held{elements[run.offset + i * run.stride]} : Held{};
    memcpy(pack.words + spread_word<sizeof(Element)>(i), &element, sizeof(element));
  }
  return pack;
}

template <class Lane, class Stored>
inline constexpr bool kFitsLane = [] {
  if constexpr (std::is_integral_v<Lane>) {
    return is_integer(dtype_of(Stored{})) && sizeof(Stored) <= sizeof(Lane) &&
           !(std::is_same_v<Lane, int32_t> && std::is_same_v<Stored, uint32_t>);
  } else if constexpr (std::is_same_v<Lane, ComplexOf<float>>) {
    return kIsComplex<Stored> && sizeof(Stored) <= sizeof(Lane);
  } else {
    return kWidensTo<Lane, Stored>;
  }
}();

template <class Lane>
bool fits_lane(DType dtype) {
  return visit_dtype(dtype, []<class Stored>(Stored) { return kFitsLane<Lane, Stored>; });
}

// An AnySource that looks at its dtype once for a whole pack.
struct PackSource {
  AnySource any;
  AnyPack scalars;

  static PackSource of(const Operand& operand, int64_t origin) {
    PackSource source{AnySource::of(operand, origin), {}};
    const int size = element_size(operand.dtype);
    for (int at = 0; operand.is_host_scalar && at < kAnyPackBytes; at += size) {
      memcpy(reinterpret_cast<char*>(source.scalars.words) + at, operand.data, size);
    }
    return source;
  }

  template <int kCount>
  __device__ __forceinline__ AnyPack fetch(Run run) const {
    if constexpr (kCount <= 2) {
      if (any.size == 16) {
        return fetch_run<RawElement, kCount>(any.data, run);
      }
    }
    if constexpr (kCount <= 4) {
      if (any.size == 8) {
        return fetch_run<uint64_t, kCount>(any.data, run);
      }
    }
    return any.size == 4   ? fetch_run<uint32_t, kCount>(any.data, run)
           : any.size == 2 ? fetch_run<uint16_t, kCount>(any.data, run)
           : any.size == 1 ? fetch_run<uint8_t, kCount>(any.data, run)
                           : scalars;
  }

  template <int kCount>
  __device__ __forceinline__ void finish_fetch(AnyPack& pack) const {
    if (any.size == 1) {
      close_up<1, kCount>(pack);
    } else if (any.size == 2) {
      close_up<2, kCount>(pack);
    }
  }

  // Returns whether the lanes are faithful. Negative views are too rare to earn code here.
  template <class Lane, int kCount>
  __device__ __forceinline__ bool decode(const AnyPack& pack, Lane (&lanes)[kCount]) const {
    const bool are_faithful = visit_dtype(any.dtype, [&](auto stored) -> bool {
      if constexpr (kFitsLane<Lane, decltype(stored)>) {
        return unpack<decltype(stored)>(pack, lanes);
      } else {
        __builtin_unreachable();
      }
    });
    if constexpr (kIsComplex<Lane>) {
#pragma unroll
      for (Lane& lane : lanes) {
        lane = resolve(lane, any.conjugate, false);
      }
    }
    return are_faithful & !any.negate;
  }
};

}  // namespace torchclose::cuda
