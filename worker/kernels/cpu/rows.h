// Kernels that take a token at a time, in fp32. Matrices are contiguous, with a row for each token.
#pragma once

#include <cstdint>

#include "worker/kernels/cpu/attention.h"

namespace lockstep::cpu {

struct Size {
  int64_t rows;
  int64_t columns;
};

// sum = x + branch, and y = sum * scales * weight with scales = 1 / sqrt(mean(sum^2) + eps).
// Without a `branch`, x is the sum and `sum` is not written.
void RmsNormForward(Size size, const float* x, const float* branch, const float* weight, float eps,
                    float* sum, float* scales, float* y);
// `passing`, if given, is the gradient that the sum has from its other uses.
void RmsNormBackward(Size size, const float* sum, const float* scales, const float* weight,
                     const float* y_gradient, const float* passing, float* sum_gradient,
                     float* weight_gradient);

// y = silu(gate) * up. `size` is that of y, and a row of `gate_up` is twice as long.
void SwiGluForward(Size size, const float* gate_up, float* y);
void SwiGluBackward(Size size, const float* gate_up, const float* y_gradient, float* gradient);

// Turns elements i and i + head_dim / 2 of each head by the angle whose cosine and sine are at
// [position, i], times `sign`. Without angles it copies.
struct Turn {
  int64_t batch;
  int64_t length;
  int64_t heads;
  int64_t head_dim;
  const float* cos;
  const float* sin;
  float sign;
};
void Rotate(const Turn& turn, const HeadArray& from, const HeadArray& to);

// Each row's maximum, and the sum of e^(logit - maximum).
void SoftmaxSums(Size size, const float* logits, float* maxima, float* sums);
// y = e^(logit - maximum) * factor, with a maximum and a factor for each row.
void ScaledExponentials(Size size, const float* logits, const float* maxima, const float* factors,
                        float* y);

}  // namespace lockstep::cpu
