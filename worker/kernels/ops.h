// Small operations on one device.
#pragma once

#include <cstdint>

#include "ATen/core/Tensor.h"

namespace lockstep {

// The dtype in which values of `dtype` are summed: fp32 for the 16-bit ones.
inline at::ScalarType WideType(at::ScalarType dtype) {
  return dtype == at::kDouble ? at::kDouble : at::kFloat;
}

// Whether the kernels of worker/kernels/cpu apply. Other tensors get libtorch's operations.
inline bool HasCpuKernels(const at::Tensor& x) {
  return x.is_cpu() && x.scalar_type() == at::kFloat && x.numel() > 0;
}

// a: [m, k] x b: [k, n] + bias: [n], if that is given. Outside autograd.
at::Tensor MatrixProduct(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias = {});

// sum: [m, n] += a: [m, k] x b: [k, n], in the precision of `sum`.
void AccumulateProduct(const at::Tensor& sum, const at::Tensor& a, const at::Tensor& b);

// flat: [n] -> an fp64 scalar, accurate however long `flat` is.
at::Tensor SumOfSquares(const at::Tensor& flat);

// x: [tokens, n], weight: [n] -> x / sqrt(mean(x^2) + eps) * weight. Differentiable.
at::Tensor RmsNormalize(const at::Tensor& x, const at::Tensor& weight, double eps);

struct Residual {
  at::Tensor sum;
  at::Tensor normalized;
};

// x + branch, or x if there is no `branch`, and RmsNormalize of that, in one pass each way.
Residual AddAndRmsNormalize(const at::Tensor& x, const at::Tensor& branch, const at::Tensor& weight,
                            double eps);

// gate_up: [tokens, 2 * n] -> silu(gate) * up: [tokens, n]. Differentiable.
at::Tensor SwiGlu(const at::Tensor& gate_up);

// The same seed drops the same elements. Differentiable.
at::Tensor Dropout(const at::Tensor& x, double probability, uint64_t seed);

}  // namespace lockstep
