// The vector code on AVX2. cpu/vector/generic_primitives.h says what each primitive does.
#ifdef __x86_64__
#include <immintrin.h>

#include "cpu/accuracy_kernels.h"
#include "cpu/kernels.h"
#include "cpu/profile_kernels.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c")
#endif

namespace torchclose::cpu::avx2 {

using Floats [[gnu::vector_size(32)]] = float;
using Doubles [[gnu::vector_size(32)]] = double;

inline Floats load_floats(const Half* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

inline Floats load_floats(const BFloat16* from) {
  const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
}

template <int kHalf>
inline Doubles to_doubles(Floats x) {
  return _mm256_cvtps_pd(_mm256_extractf128_ps(x, kHalf));
}

inline Floats to_floats(Doubles low, Doubles high) {
  return _mm256_set_m128(_mm256_cvtpd_ps(high), _mm256_cvtpd_ps(low));
}

inline __m256i nearest_halves(Floats low, Floats high) {
  return _mm256_set_m128i(_mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT),
                          _mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT));
}

inline void leave_vector_code() { _mm256_zeroupper(); }

inline void deinterleave(Doubles first, Doubles second, Doubles& even, Doubles& odd) {
  const __m256d low = _mm256_permute2f128_pd(first, second, 0x20);
  const __m256d high = _mm256_permute2f128_pd(first, second, 0x31);
  even = _mm256_unpacklo_pd(low, high);
  odd = _mm256_unpackhi_pd(low, high);
}

inline uint32_t lane_bits(Floats x) { return _mm256_movemask_ps(x); }
inline uint32_t lane_bits(Doubles x) { return _mm256_movemask_pd(x); }
inline Floats vmax(Floats x, Floats y) { return _mm256_max_ps(x, y); }
inline Doubles vmax(Doubles x, Doubles y) { return _mm256_max_pd(x, y); }
inline Floats vmin(Floats x, Floats y) { return _mm256_min_ps(x, y); }
inline Doubles vmin(Doubles x, Doubles y) { return _mm256_min_pd(x, y); }
inline Doubles vsqrt(Doubles x) { return _mm256_sqrt_pd(x); }
inline constexpr bool kIsFused = true;
inline Floats multiply_add(Floats x, Floats y, Floats sum) { return _mm256_fmadd_ps(x, y, sum); }
inline Doubles multiply_add(Doubles x, Doubles y, Doubles sum) {
  return _mm256_fmadd_pd(x, y, sum);
}
inline Floats multiply_subtract(Floats x, Floats y, Floats z) { return _mm256_fmsub_ps(x, y, z); }
inline Doubles multiply_subtract(Doubles x, Doubles y, Doubles z) {
  return _mm256_fmsub_pd(x, y, z);
}

#include "cpu/vector/body.h"

}  // namespace torchclose::cpu::avx2

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif
#endif
