// The CUDA table: passes tensors to the kernels of kernels.h, and to the libraries.
#pragma once

#include "worker/kernels/table.h"

namespace lockstep::cuda {

Kernels Table();

// Kernels::fp8_product for operands whose rows have no padding. The GPU worker and the emulator
// each define it.
void MultiplyInFp8(const at::Tensor& out, const Fp8Matrix& a, const Fp8Matrix& b);

}  // namespace lockstep::cuda
