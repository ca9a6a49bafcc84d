// Joins hand-written backward passes to libtorch's autograd, and keeps its costly headers in one
// file.
#pragma once

#include <functional>
#include <vector>

#include "ATen/TensorOperators.h"
#include "ATen/core/Tensor.h"
#include "c10/core/GradMode.h"

namespace lockstep {

using Tensors = std::vector<at::Tensor>;

// From the gradients of the outputs, which it must not change, to those of the inputs. It runs at
// most once, and what it captured is freed then.
using BackwardFunction = std::function<Tensors(const Tensors& gradients)>;

// Gives aliases of `outputs`, which were computed from detached `inputs`, whose backward pass is
// `backward`. With `has_parameters`, that runs even if no input needs a gradient.
Tensors Differentiable(Tensors outputs, const Tensors& inputs, BackwardFunction backward,
                       bool has_parameters = false);

// The same for one output and at most one input.
at::Tensor Differentiable(const at::Tensor& output, const at::Tensor& input,
                          std::function<at::Tensor(const at::Tensor& gradient)> backward,
                          bool has_parameters = false);

// Backpropagates `gradients` from `roots` into the leaves that they depend on.
void Backpropagate(const Tensors& roots, const Tensors& gradients);

// The gradients of `leaves`, given that of `root`.
Tensors Gradients(const at::Tensor& root, const at::Tensor& gradient, const Tensors& leaves);

// Calls `hook` whenever a backward pass has added to the gradient of `leaf`. Null removes it.
void SetGradientHook(const at::Tensor& leaf, std::function<void()> hook);

}  // namespace lockstep
