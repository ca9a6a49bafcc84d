// What processors can do at best in dense matrix products: the denominator of MFU.
#pragma once

#include <string>
#include <string_view>

#include "c10/core/ScalarType.h"

namespace lockstep {

// The model of this machine's CPU.
std::string ProcessorName();

// FLOP/s of one core, from a few milliseconds of multiplying in registers at the first call.
double CorePeakFlops(c10::ScalarType dtype);

// FLOP/s of the GPU that the driver calls `name`, without sparsity or TF32; 0 if it is not known.
double GpuPeakFlops(std::string_view name, c10::ScalarType dtype);

}  // namespace lockstep
