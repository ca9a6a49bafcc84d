// Gives the emulated worker one kernel that is slightly wrong, as a bad compiler or driver might.

#include "worker/kernels/cuda/table.h"

namespace lockstep {

const DeviceKernels* LinkedKernels() {
  static const DeviceKernels linked = [] {
    Kernels kernels = cuda::Table();
    kernels.swiglu_backward = [](const at::Tensor& gate_up, const at::Tensor& dy) {
      at::Tensor gradient = cuda::Table().swiglu_backward(gate_up, dy);
      gradient.select(1, -1).zero_();
      return gradient;
    };
    return DeviceKernels{c10::kCPU, kernels};
  }();
  return &linked;
}

}  // namespace lockstep
