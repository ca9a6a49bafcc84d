// Makes the CUDA table, under the emulator, that of the CPU.

#include "worker/kernels/cuda/table.h"

namespace lockstep {

const DeviceKernels* LinkedKernels() {
  static const DeviceKernels linked = {c10::kCPU, cuda::Table()};
  return &linked;
}

}  // namespace lockstep
