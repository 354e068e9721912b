// All that the kernels need of CUDA beyond its built-in indices, barrier and vote.
// tests/cuda_host has a file of this name that runs the same kernels on host threads.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace torchclose::cuda {

template <class... Arguments>
void launch(void (*kernel)(Arguments...), int blocks, int threads, void* stream,
            Arguments... arguments) {
  kernel<<<blocks, threads, 0, static_cast<cudaStream_t>(stream)>>>(arguments...);
  const cudaError_t error = cudaGetLastError();
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("torchclose: a CUDA kernel failed to launch: ") +
                             cudaGetErrorString(error));
  }
}

// The stand-in counts these, so that a test can show how rare they are.
__device__ inline void note_declined_pair() {}

__device__ inline uint4 load_16_bytes(const uint4* address) { return __ldg(address); }

__device__ inline int count_bits(uint32_t bits) { return __popc(bits); }

__device__ inline uint32_t distance_32(uint32_t x, uint32_t y) { return __usad(x, y, 0); }
__device__ inline uint32_t distance_32(int32_t x, int32_t y) { return __sad(x, y, 0); }

// To the nearest float on one side.
__device__ inline float float_below(double x) { return __double2float_rd(x); }
__device__ inline float float_below(uint32_t x) { return __uint2float_rz(x); }
__device__ inline float float_below(uint64_t x) { return __ull2float_rz(x); }
__device__ inline float float_above(uint32_t x) { return __uint2float_ru(x); }
__device__ inline float float_above(uint64_t x) { return __ull2float_ru(x); }

// Off by no more than 2^-22 of the result. A subnormal counts as 0.
__device__ inline float rough_sqrt(float x) {
  float root;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(x));
  return root;
}

// Each of the four hexadecimal digits of `choice` names a byte: 0 to 3 of `low`, 4 to 7 of `high`.
__device__ inline uint32_t choose_bytes(uint32_t low, uint32_t high, uint32_t choice) {
  return __byte_perm(low, high, choice);
}

// Two halves times 2^kPower, which must be exact.
template <int kPower>
__device__ inline uint32_t scale_halves(uint32_t halves) {
  if constexpr (kPower != 0) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(halves) : "r"((15 + kPower) * 0x04000400));
  }
  return halves;
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
#define TORCHCLOSE_HAS_FLOAT8_HARDWARE
__device__ inline uint32_t halves_of_e4m3(uint16_t two) {
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(two));
  return halves;
}
#endif

// A volatile access is a relaxed atomic one in PTX's memory model.
__device__ inline bool load_relaxed(const bool* flag) {
  return *static_cast<const volatile bool*>(flag);
}

__device__ inline void store_relaxed(bool* flag, bool value) {
  *static_cast<volatile bool*>(flag) = value;
}

__device__ inline void atomic_increment(uint32_t* count) { atomicAdd(count, 1); }

__device__ inline void atomic_add(double* total, double value) { atomicAdd(total, value); }

// Doubles that are not negative have the order of their bits, read as signed so that -0 is least.
__device__ inline void atomic_max(double* most, double value) {
  atomicMax(reinterpret_cast<long long*>(most), __double_as_longlong(value));
}

}  // namespace torchclose::cuda
