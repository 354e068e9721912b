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

__device__ inline uint4 load_16_bytes(const uint4* address) { return __ldg(address); }

// A volatile access is a relaxed atomic one in PTX's memory model.
__device__ inline bool load_relaxed(const bool* flag) {
  return *static_cast<const volatile bool*>(flag);
}

__device__ inline void store_relaxed(bool* flag, bool value) {
  *static_cast<volatile bool*>(flag) = value;
}

__device__ inline void atomic_add(double* total, double value) { atomicAdd(total, value); }

// Doubles that are not negative have the order of their bits, read as signed so that -0 is least.
__device__ inline void atomic_max(double* most, double value) {
  atomicMax(reinterpret_cast<long long*>(most), __double_as_longlong(value));
}

}  // namespace torchclose::cuda
