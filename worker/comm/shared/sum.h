// Sums of tensors' bytes that come out the same on every rank and in every run.
#pragma once

#include "c10/core/ScalarType.h"
#include "worker/comm/shared/operation.h"

namespace lockstep {

// 16-bit floats are summed in fp32 and rounded once. Throws for a dtype that has no sum.
SumFunction SumOf(c10::ScalarType dtype);

}  // namespace lockstep
