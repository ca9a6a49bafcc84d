// One fused pass of AdamW over lists of flat tensors.
#pragma once

#include "ATen/core/Tensor.h"

namespace lockstep {

struct AdamWUpdate {
  double learning_rate = 0;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double weight_decay = 0;
  // These are fp32 scalars on the device, so that the host need not know them.
  at::Tensor step;     // Counted from 1.
  at::Tensor divisor;  // Of the gradients.
  at::Tensor skip;     // If it is 1, nothing changes.
};

// The tensors are contiguous, and of one dtype. It may overwrite the gradients.
void UpdateWithAdamW(at::TensorList weights, at::TensorList gradients, at::TensorList means,
                     at::TensorList squares, const AdamWUpdate& update);

}  // namespace lockstep
