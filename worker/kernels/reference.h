// Parts of the reference table that have a file of their own, or other users.
#pragma once

#include <cstdint>

#include "worker/kernels/table.h"

namespace lockstep {

// Takes a block of queries at a time, so that neither scores nor a mask ever exist for all of them.
Attended ReferenceAttention(const Heads& heads, const AttendOptions& options);

// Drops elements of tensors shaped as `like`, and scales the others up.
class DropoutMask {
 public:
  DropoutMask(const at::Tensor& like, double probability, uint64_t seed);
  at::Tensor operator()(const at::Tensor& x) const;

 private:
  at::Tensor kept_;  // Undefined if all are.
  double scale_;
};

}  // namespace lockstep
