// The walk over one piece of any dtypes and strides, with a mask and an atol for each pair.
// cuda/dense.cuh describes a Fold.
#pragma once

#include "cuda/rows.h"
#include "cuda/screen.cuh"
#include "cuda/source.cuh"

namespace torchclose::cuda {

// The rule gives all integers the same figures in Integer as in double.
template <class Lane>
using ValueOf = std::conditional_t<kIsWhole<Lane>, Integer,
                                   std::conditional_t<kIsComplex<Lane>, Complex, Lane>>;

struct Strided {
  Rows rows;
  PackSource a, b;
  AnySource mask, atol;
  bool has_mask, has_atol;

  // A bit for each pair that counts.
  template <int kCount>
  __device__ __forceinline__ unsigned select(const Place& place) const {
    if (!has_mask || place.present == 0) {
      return place.present;
    }
    const uint32_t stride = rows.piece.dims[0].mask_stride;
    if (stride == 0) {
      const auto* bytes = static_cast<const uint8_t*>(mask.data);
      return (mask.size == 0 ? mask.scalar.low : bytes[place.mask]) != 0 ? place.present : 0;
    }
    AnyPack bytes = fetch_run<uint8_t, kCount>(mask.data, {place.mask, stride, place.present});
    close_up<1, kCount>(bytes);
    // The product gathers the top bits of four bytes.
    const auto bits = [](uint32_t word) {
      return ((word | any_low_bits(word)) & ~kLowBits) * 0x00204081U >> 28;
    };
    return bits(bytes.words[0]) | bits(bytes.words[1]) << 4;
  }

  template <class Stored, class Lane, int kCount>
  __device__ __forceinline__ void read_atol_as(const Place& place,
                                               Pairs<Lane, kCount>& pairs) const {
    const auto narrowed = [&](Stored stored) -> Scalar<Lane> {
      const auto value = value_of(stored);
      pairs.are_faithful &= (value >= 0) & (value < kGreatestAtol);
      if constexpr (std::is_same_v<Stored, double>) {
        return Screen<Lane>::narrowed(value);
      } else {
        return value;
      }
    };
    const auto* entries = static_cast<const Stored*>(atol.data);
    const uint32_t stride = rows.piece.dims[0].atol_stride;
    if (stride == 0) {
      Stored scalar;
      memcpy(&scalar, &atol.scalar, sizeof(scalar));
      const Scalar<Lane> shared = narrowed(atol.size == 0 ? scalar : entries[place.atol]);
#pragma unroll
      for (auto& entry : pairs.atol) {
        entry = shared;
      }
    } else {
#pragma unroll
      for (uint32_t i = 0; i < kCount; ++i) {
        const bool counts = (pairs.selected >> i & 1) != 0;
        pairs.atol[i] = narrowed(counts ? entries[place.atol + i * stride] : Stored{});
      }
    }
  }

  template <class Lane, int kCount>
  __device__ __forceinline__ void read_atol(const Place& place, Pairs<Lane, kCount>& pairs) const {
    if (atol.dtype == DType::Float) {
      read_atol_as<float>(place, pairs);
    } else if (atol.dtype == DType::BFloat16) {
      read_atol_as<BFloat16>(place, pairs);
    } else if (atol.dtype == DType::Half) {
      read_atol_as<Half>(place, pairs);
    } else if (atol.dtype == DType::Double) {
      read_atol_as<double>(place, pairs);
    } else {
      pairs.are_faithful = false;
    }
    pairs.are_faithful &= !atol.negate;
  }

  template <class Lane, int kCount = kAnyPackCount<Lane>>
  __device__ __forceinline__ Pairs<Lane, kCount> pairs_at(const Place& place, const AnyPack& a_pack,
                                                          const AnyPack& b_pack,
                                                          Scalar<Lane> common_atol) const {
    Pairs<Lane, kCount> pairs;
    pairs.out = rows.piece.origin.out + place.out;
    pairs.out_stride = rows.piece.dims[0].out_stride;
    pairs.present = place.present;
    pairs.selected = select<kCount>(place);
    pairs.are_faithful = true;
#pragma unroll
    for (auto& entry : pairs.atol) {
      entry = common_atol;
    }
    if (has_atol && pairs.selected != 0) {
      read_atol(place, pairs);
    }
    pairs.are_faithful &= a.decode(a_pack, pairs.a);
    pairs.are_faithful &= b.decode(b_pack, pairs.b);
    if (pairs.selected != pairs.kAll) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const bool counts = (pairs.selected >> i & 1) != 0;
        pairs.a[i] = counts ? pairs.a[i] : Lane{};
        pairs.b[i] = counts ? pairs.b[i] : Lane{};
      }
    }
    return pairs;
  }

  // Reads a declined pack again, a pair at a time.
  template <class Lane, class Fold>
  __device__ __forceinline__ void add_each(Place place, double common_atol, Fold& fold) const {
    const PieceDim& dim = rows.piece.dims[0];
    unsigned selected = select<kAnyPackCount<Lane>>(place);
#pragma unroll 1
    for (uint32_t i = 0; selected != 0; ++i, selected >>= 1) {
      if ((selected & 1) != 0) {
        note_declined_pair();
        fold.add(a.any.decode<ValueOf<Lane>>(a.any.fetch(place.a + i * dim.a_stride)),
                 b.any.decode<ValueOf<Lane>>(b.any.fetch(place.b + i * dim.b_stride)),
                 has_atol ? atol.decode<double>(atol.fetch(place.atol + i * dim.atol_stride))
                          : common_atol,
                 rows.piece.origin.out + place.out + i * dim.out_stride);
      }
    }
  }
};

// By the whole block: each thread hands over the pack that it fetched for the thread `to`.
__device__ __forceinline__ void exchange(AnyPack& pack, uint32_t to) {
  // A gap after every eight keeps both directions free of bank conflicts.
  __shared__ uint4 tile[2][kThreads + kThreads / 8];
  uint4 halves[2];
  memcpy(halves, &pack, sizeof(pack));
  __syncthreads();
  tile[0][to + to / 8] = halves[0];
  tile[1][to + to / 8] = halves[1];
  __syncthreads();
  halves[0] = tile[0][threadIdx.x + threadIdx.x / 8];
  halves[1] = tile[1][threadIdx.x + threadIdx.x / 8];
  memcpy(&pack, halves, sizeof(pack));
}

template <class Fold, class Lane>
__global__ void __launch_bounds__(kThreads, Fold::kStridedResidentBlocks)
    walk_strided(const __grid_constant__ Strided walk,
                 const __grid_constant__ typename Fold::Arguments arguments) {
  constexpr int kCount = kAnyPackCount<Lane>;
  const Rows& rows = walk.rows;
  const PieceDim& inner = rows.piece.dims[0];
  const uint32_t partner = rows.transposed(threadIdx.x);
  Fold fold(arguments);
  uint32_t share = blockIdx.x;
  if constexpr (Fold::kTakesSample) {
    Place first = rows.locate<kCount>(share, threadIdx.x);
    first.present &= 0U - first.present;  // its lowest bit
    walk.add_each<Lane>(first, arguments.tolerance.exact.atol, fold);
    fold.end_sample();
  }
  for (int step = 0; share < rows.shares && fold.proceed(step); ++step, share += gridDim.x) {
    Place places[kStridedLoads];
    AnyPack a[kStridedLoads];
    AnyPack b[kStridedLoads];
#pragma unroll
    for (uint32_t k = 0; k < kStridedLoads; ++k) {
      places[k] = rows.locate<kCount>(share, k * blockDim.x + threadIdx.x);
      Run a_run{places[k].a, inner.a_stride, places[k].present};
      Run b_run{places[k].b, inner.b_stride, places[k].present};
      if (rows.has_tiles()) {
        const Place across = rows.locate<kCount>(share, k * blockDim.x + partner);
        a_run = rows.a_is_across ? Run{across.a, inner.a_stride, across.present} : a_run;
        b_run = rows.b_is_across ? Run{across.b, inner.b_stride, across.present} : b_run;
      }
      a[k] = walk.a.fetch<kCount>(a_run);
      b[k] = walk.b.fetch<kCount>(b_run);
    }
    unsigned declined = 0;
#pragma unroll
    for (uint32_t k = 0; k < kStridedLoads; ++k) {
      walk.a.finish_fetch<kCount>(a[k]);
      walk.b.finish_fetch<kCount>(b[k]);
      if (rows.a_is_across) {
        exchange(a[k], partner);
      }
      if (rows.b_is_across) {
        exchange(b[k], partner);
      }
      const auto pairs = walk.pairs_at<Lane>(places[k], a[k], b[k], fold.screen.atol());
      declined |= fold.try_add(pairs) || pairs.selected == 0 ? 0U : 1U << k;
    }
#pragma unroll 1
    for (uint32_t slot = threadIdx.x; declined != 0; declined >>= 1, slot += blockDim.x) {
      if ((declined & 1) != 0) {
        walk.add_each<Lane>(rows.locate<kCount>(share, slot), arguments.tolerance.exact.atol, fold);
      }
    }
  }
  fold.finish();
}

}  // namespace torchclose::cuda
