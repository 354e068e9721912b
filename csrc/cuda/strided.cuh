// The walk over one piece of any strides. cuda/dense.cuh describes a Fold.
#pragma once

#include "cuda/pieces.h"
#include "cuda/primitives.cuh"

namespace torchclose::cuda {

// A source fetches first and decodes later, so that several loads are in flight.
template <class Stored>
struct TypedSource {
  using Raw = Stored;

  const Stored* data;

  static TypedSource of(const Operand& operand, int64_t origin) {
    return {static_cast<const Stored*>(operand.data) + origin};
  }

  __device__ __forceinline__ Raw fetch(uint32_t offset) const { return data[offset]; }

  template <class Value>
  __device__ __forceinline__ Value decode(Raw raw) const {
    return widen<Value>(raw);
  }
};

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

  __device__ __forceinline__ Raw fetch(uint32_t offset) const {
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

template <class Fold, class Value, class SourceA, class SourceB>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Fold, Value>)
    walk_strided(const __grid_constant__ Piece piece, const SourceA source_a,
                 const SourceB source_b, const typename Fold::Arguments arguments) {
  Fold fold(arguments);
  const uint32_t step_size = blockDim.x * kStridedLoads;
  uint32_t start = blockIdx.x * step_size;
  for (int step = 0; start < piece.numel && fold.proceed(step);
       ++step, start += gridDim.x * step_size) {
    const uint32_t first = start + threadIdx.x;
    uint32_t rest[kStridedLoads];
    uint32_t a_offset[kStridedLoads] = {};
    uint32_t b_offset[kStridedLoads] = {};
    int64_t out[kStridedLoads] = {};
#pragma unroll
    for (int k = 0; k < kStridedLoads; ++k) {
      // Threads beyond the end fetch the last element, and drop it.
      rest[k] = smaller(first + k * blockDim.x, piece.numel - 1);
    }
#pragma unroll 1
    for (int d = 0; d < piece.ndim; ++d) {
      const PieceDim dim = piece.dims[d];
#pragma unroll
      for (int k = 0; k < kStridedLoads; ++k) {
        const uint32_t outer = dim.size.quotient(rest[k]);
        const uint32_t position = rest[k] - outer * dim.size.divisor;
        a_offset[k] += position * dim.a_stride;
        b_offset[k] += position * dim.b_stride;
        out[k] += position * dim.out_stride;
        rest[k] = outer;
      }
    }
    typename SourceA::Raw a[kStridedLoads];
    typename SourceB::Raw b[kStridedLoads];
#pragma unroll
    for (int k = 0; k < kStridedLoads; ++k) {
      a[k] = source_a.fetch(a_offset[k]);
      b[k] = source_b.fetch(b_offset[k]);
    }
#pragma unroll
    for (int k = 0; k < kStridedLoads; ++k) {
      if (first + k * blockDim.x < piece.numel) {
        fold.add(source_a.template decode<Value>(a[k]), source_b.template decode<Value>(b[k]),
                 piece.origin.out + out[k]);
      }
    }
  }
  fold.finish();
}

}  // namespace torchclose::cuda
