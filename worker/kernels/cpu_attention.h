// The CPU kernels for attention, as operations on tensors. Use attention.h, which chooses.
#pragma once

#include "worker/kernels/attention.h"

namespace lockstep {

// Rotates from: [batch, length, heads, head_dim] into `to`, or back with a sign of -1. An empty
// `rotation` copies. Gives false, having done nothing, if the tensors are not for these kernels.
bool RotateOnCpu(const at::Tensor& to, const at::Tensor& from, const Rotation& rotation, int sign);

bool CanAttendOnCpu(const Heads& heads, const AttendOptions& options);
at::Tensor AttendOnCpu(const Heads& heads, const AttendOptions& options);

}  // namespace lockstep
