// What the adapter needs of the CUDA runtime, which is linked into the kernel library alone.
#pragma once

#include <string>

namespace torchclose::cuda {

// Makes the device this thread's current one, and returns its number of multiprocessors.
int use_device(int index);

// The runtime's reason why the kernels cannot run on the device, or "" if they can.
// Changes this thread's current device.
std::string why_no_kernel(int index);

}  // namespace torchclose::cuda
