// The vector code on NEON. cpu/vector/generic_primitives.h says what each primitive does.
// Only ARMv8.0-A is used, which every aarch64 processor has, so there is no target pragma.
#ifdef __aarch64__
#include <arm_neon.h>

#include "cpu/accuracy_kernels.h"
#include "cpu/kernels.h"
#include "cpu/profile_kernels.h"

namespace torchclose::cpu::neon {

using Floats [[gnu::vector_size(16)]] = float;
using Doubles [[gnu::vector_size(16)]] = double;

inline uint16x4_t load_four(const void* from) {
  uint16x4_t bits;
  memcpy(&bits, from, sizeof(bits));
  return bits;
}

inline Floats load_floats(const Half* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(load_four(from)));
}

inline Floats load_floats(const BFloat16* from) {
  return vreinterpretq_f32_u32(vshll_n_u16(load_four(from), 16));
}

template <int kHalf>
inline Doubles to_doubles(Floats x) {
  return kHalf == 0 ? vcvt_f64_f32(vget_low_f32(x)) : vcvt_high_f64_f32(x);
}

inline Floats to_floats(Doubles low, Doubles high) {
  return vcvt_high_f32_f64(vcvt_f32_f64(low), high);
}

inline uint16x8_t nearest_halves(Floats low, Floats high) {
  return vreinterpretq_u16_f16(vcvt_high_f16_f32(vcvt_f16_f32(low), high));
}

inline void leave_vector_code() {}

inline void deinterleave(Doubles first, Doubles second, Doubles& even, Doubles& odd) {
  even = vuzp1q_f64(first, second);
  odd = vuzp2q_f64(first, second);
}

// No instruction gathers the signs, so each lane selects its own bit and the lanes are added up.
inline uint32_t lane_bits(Floats x) {
  return vaddvq_u32(vcltzq_s32(vreinterpretq_s32_f32(x)) & uint32x4_t{1, 2, 4, 8});
}
inline uint32_t lane_bits(Doubles x) {
  return vaddvq_u64(vcltzq_s64(vreinterpretq_s64_f64(x)) & uint64x2_t{1, 2});
}

// Unlike a mask on the bits, these merge with the subtraction before them into one instruction.
inline Floats vabs(Floats x) { return vabsq_f32(x); }
inline Doubles vabs(Doubles x) { return vabsq_f64(x); }

// Of a NaN and a number, FMAX gives the NaN and FMAXNM the number. Neither always gives `y`.
template <class Lanes>
inline Lanes vmax(Lanes x, Lanes y) {
  return x > y ? x : y;
}
template <class Lanes>
inline Lanes vmin(Lanes x, Lanes y) {
  return x < y ? x : y;
}

inline Doubles vsqrt(Doubles x) { return vsqrtq_f64(x); }
inline constexpr bool kIsFused = true;
inline Floats multiply_add(Floats x, Floats y, Floats sum) { return vfmaq_f32(sum, x, y); }
inline Doubles multiply_add(Doubles x, Doubles y, Doubles sum) { return vfmaq_f64(sum, x, y); }

// FMLS gives z - x * y, and negating that would give a tie the sign of an excess.
template <class Lanes>
inline Lanes multiply_subtract(Lanes x, Lanes y, Lanes z) {
  return multiply_add(x, y, -z);
}

#include "cpu/vector/body.h"

}  // namespace torchclose::cpu::neon
#endif
