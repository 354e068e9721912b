// The vector code on AVX-512. cpu/vector/generic_primitives.h says what each primitive does.
#ifdef __x86_64__
// GCC 12 warns of the values that this header leaves undefined on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "cpu/accuracy_kernels.h"
#include "cpu/kernels.h"
#include "cpu/profile_kernels.h"

#ifdef __clang__
#pragma clang attribute push( \
    __attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,fma,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx512f,avx512dq,avx512bw,avx512vl,fma,f16c")
#endif

namespace torchclose::cpu::avx512 {

using Floats [[gnu::vector_size(64)]] = float;
using Doubles [[gnu::vector_size(64)]] = double;

inline Floats load_floats(const Half* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

inline Floats load_floats(const BFloat16* from) {
  const __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(bits), 16));
}

template <int kHalf>
inline Doubles to_doubles(Floats x) {
  return _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, kHalf));
}

inline Floats to_floats(Doubles low, Doubles high) {
  return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(low)), _mm512_cvtpd_ps(high), 1);
}

inline __m512i nearest_halves(Floats low, Floats high) {
  return _mm512_inserti64x4(_mm512_castsi256_si512(_mm512_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT)),
                            _mm512_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT), 1);
}

inline void leave_vector_code() { _mm256_zeroupper(); }

inline void deinterleave(Doubles first, Doubles second, Doubles& even, Doubles& odd) {
  even = _mm512_permutex2var_pd(first, _mm512_setr_epi64(0, 2, 4, 6, 8, 10, 12, 14), second);
  odd = _mm512_permutex2var_pd(first, _mm512_setr_epi64(1, 3, 5, 7, 9, 11, 13, 15), second);
}

inline uint32_t lane_bits(Floats x) { return _mm512_movepi32_mask(_mm512_castps_si512(x)); }
inline uint32_t lane_bits(Doubles x) { return _mm512_movepi64_mask(_mm512_castpd_si512(x)); }
inline Floats vmax(Floats x, Floats y) { return _mm512_max_ps(x, y); }
inline Doubles vmax(Doubles x, Doubles y) { return _mm512_max_pd(x, y); }
inline Floats vmin(Floats x, Floats y) { return _mm512_min_ps(x, y); }
inline Doubles vmin(Doubles x, Doubles y) { return _mm512_min_pd(x, y); }
inline Doubles vsqrt(Doubles x) { return _mm512_sqrt_pd(x); }
inline constexpr bool kIsFused = true;
inline Floats multiply_add(Floats x, Floats y, Floats sum) { return _mm512_fmadd_ps(x, y, sum); }
inline Doubles multiply_add(Doubles x, Doubles y, Doubles sum) {
  return _mm512_fmadd_pd(x, y, sum);
}
inline Floats multiply_subtract(Floats x, Floats y, Floats z) { return _mm512_fmsub_ps(x, y, z); }
inline Doubles multiply_subtract(Doubles x, Doubles y, Doubles z) {
  return _mm512_fmsub_pd(x, y, z);
}

#include "cpu/vector/body.h"

}  // namespace torchclose::cpu::avx512

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif
#endif
