#include <cuda_runtime.h>

#include <stdexcept>

#include "cuda/runtime.h"

namespace torchclose::cuda {
namespace {

// Never launched. It is built for the same architectures as every other kernel.
__global__ void probe() {}

void check(cudaError_t error) {
  if (error != cudaSuccess) {
    cudaGetLastError();  // or the next launch would report it again
    throw std::runtime_error(std::string("torchclose: CUDA error: ") + cudaGetErrorString(error));
  }
}

// As opposed to a fault of the moment, such as a lack of memory.
bool is_permanent(cudaError_t error) {
  switch (error) {
    case cudaErrorCallRequiresNewerDriver:
    case cudaErrorInsufficientDriver:
    case cudaErrorInvalidDeviceFunction:
    case cudaErrorInvalidKernelImage:
    case cudaErrorInvalidPtx:
    case cudaErrorJitCompilationDisabled:
    case cudaErrorJitCompilerNotFound:
    case cudaErrorNoDevice:
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorStubLibrary:
    case cudaErrorUnsupportedPtxVersion:
      return true;
    default:
      return false;
  }
}

// Setting the device that is current already would unbind a green context.
cudaError_t make_current(int index) {
  int current = 0;
  const cudaError_t error = cudaGetDevice(&current);
  return error != cudaSuccess || current == index ? error : cudaSetDevice(index);
}

}  // namespace

int use_device(int index) {
  int multiprocessors = 0;
  check(make_current(index));
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, index));
  return multiprocessors;
}

std::string why_no_kernel(int index) {
  cudaError_t error = make_current(index);
  if (error == cudaSuccess) {
    cudaFuncAttributes attributes{};
    error = cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(probe));
  }
  if (is_permanent(error)) {
    cudaGetLastError();
    return cudaGetErrorString(error);
  }
  check(error);
  return "";
}

}  // namespace torchclose::cuda
