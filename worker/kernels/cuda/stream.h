// What a kernel's launch needs from libtorch, whose headers nvcc is spared.
#pragma once

#include <cuda_runtime_api.h>

namespace lockstep::cuda {

cudaStream_t CurrentStream();
// Throws if the latest launch was refused, as it is on a GPU for which there is no code.
void CheckLaunch();

}  // namespace lockstep::cuda
