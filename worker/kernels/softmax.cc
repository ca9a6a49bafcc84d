#include "worker/kernels/softmax.h"

#include "worker/kernels/cpu/rows.h"
#include "worker/kernels/cpu_tensors.h"
#include "worker/kernels/ops.h"

namespace lockstep {

RowSums SoftmaxSums(const at::Tensor& logits) {
  if (!HasCpuKernels(logits)) {
    const at::Tensor max = logits.amax(1, /*keepdim=*/true).to(WideType(logits.scalar_type()));
    return {max, logits.sub(max).exp_().sum(1, /*keepdim=*/true)};
  }
  const cpu::Size size = {logits.size(0), logits.size(1)};
  RowSums sums = {NewFloats({size.rows, 1}), NewFloats({size.rows, 1})};
  cpu::SoftmaxSums(size, Floats(logits.contiguous()), Floats(sums.max), Floats(sums.sum));
  return sums;
}

at::Tensor ScaledExponentials(const at::Tensor& logits, const at::Tensor& max,
                              const at::Tensor& factor) {
  if (!HasCpuKernels(logits)) return logits.sub(max).exp_().mul_(factor);
  at::Tensor result = NewFloats(logits.sizes());
  cpu::ScaledExponentials({logits.size(0), logits.size(1)}, Floats(logits.contiguous()),
                          Floats(max.contiguous()), Floats(factor.contiguous()), Floats(result));
  return result;
}

}  // namespace lockstep
