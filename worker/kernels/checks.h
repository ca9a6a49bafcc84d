// Compares a table with the reference on its own device, so that a kernel that is wrong or missing
// there, or a library that has changed, costs speed and not a model.
#pragma once

#include <string>
#include <vector>

#include "worker/kernels/table.h"

namespace lockstep {

struct CheckedKernels {
  Kernels kernels;  // With the reference in place of each that failed.
  std::vector<KernelVerdict> verdicts;
};

// Tries each kernel in bf16, fp16 and fp32, at sizes that fit its fast path and at ones that do
// not. `implementation` is the table's name in the verdicts.
CheckedKernels CheckKernels(const DeviceKernels& table, const std::string& implementation,
                            c10::Device device);

}  // namespace lockstep
