// Passes fp32 tensors to and from the CPU kernels. These avoid libtorch's dispatcher, whose code a
// kernel has just pushed out of the cache: on a small model it would take a tenth of the step.
#pragma once

#include "ATen/EmptyTensor.h"
#include "ATen/core/Tensor.h"

namespace lockstep {

inline at::Tensor NewFloats(at::IntArrayRef shape) {
  return at::Tensor(at::detail::empty_cpu(shape, at::kFloat));
}

// Null if `x` is undefined.
inline float* Floats(const at::Tensor& x) { return x.defined() ? x.data_ptr<float>() : nullptr; }

// Contiguous and outside autograd, or undefined as `x` is.
inline at::Tensor Plain(const at::Tensor& x) {
  if (!x.defined()) return x;
  return (x.requires_grad() ? x.variable_data() : x).contiguous();
}

}  // namespace lockstep
