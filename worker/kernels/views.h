// Views that skip libtorch's dispatcher and autograd, which cost several times as much as the view.
// A layer makes dozens, and on a small model the host's time for them is the step's.
#pragma once

#include "ATen/core/Tensor.h"

namespace lockstep {

// `offset` counts from the first element of `x`.
inline at::Tensor RawView(const at::Tensor& x, at::IntArrayRef sizes, at::IntArrayRef strides,
                          int64_t offset = 0) {
  auto view = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(x.storage()), x.key_set(), x.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, x.storage_offset() + offset);
  return view;
}

// The elements of a contiguous `x` in another shape.
inline at::Tensor Reshaped(const at::Tensor& x, at::IntArrayRef sizes) {
  const at::Tensor view = RawView(x, x.sizes(), x.strides());
  view.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  TORCH_CHECK(x.is_contiguous() && view.numel() == x.numel(), "cannot view ", x.sizes(), " as ",
              sizes);
  return view;
}

// Of a matrix.
inline at::Tensor Transposed(const at::Tensor& x) {
  return RawView(x, {x.size(1), x.size(0)}, {x.stride(1), x.stride(0)});
}

// Contiguous and without a history, or undefined as `x` is.
inline at::Tensor Plain(const at::Tensor& x) {
  if (!x.defined()) return x;
  return (x.requires_grad() ? x.variable_data() : x).contiguous();
}

}  // namespace lockstep
