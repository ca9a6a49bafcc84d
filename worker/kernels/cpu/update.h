// The optimizer's two passes over flat fp32 buffers.
#pragma once

#include <cstdint>

namespace lockstep::cpu {

double SumOfSquares(const float* x, int64_t count);

struct AdamWStep {
  double learning_rate;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  double number;  // Of this step, from 1.
  float divisor;  // Of the gradients.
};

// An element's result does not depend on where in a buffer it lies.
void AdamW(const AdamWStep& step, int64_t count, const float* gradients, float* weights,
           float* means, float* squares);

}  // namespace lockstep::cpu
