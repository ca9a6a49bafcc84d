// The two passes that cross-entropy makes over logits: [tokens, n], outside autograd. Results are
// fp32 or wider.
#pragma once

#include "ATen/core/Tensor.h"

namespace lockstep {

// [tokens, 1] each.
struct RowSums {
  at::Tensor max;
  at::Tensor sum;  // Of exp(logits - max).
};

RowSums SoftmaxSums(const at::Tensor& logits);

// exp(logits - max) * factor, for max and factor: [tokens, 1].
at::Tensor ScaledExponentials(const at::Tensor& logits, const at::Tensor& max,
                              const at::Tensor& factor);

}  // namespace lockstep
