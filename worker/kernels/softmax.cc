#include "worker/kernels/softmax.h"

#include "worker/kernels/cpu/rows.h"
#include "worker/kernels/ops.h"

namespace lockstep {

RowSums SoftmaxSums(const at::Tensor& logits) {
  if (!HasCpuKernels(logits)) {
    const at::Tensor max = logits.amax(1, /*keepdim=*/true).to(WideType(logits.scalar_type()));
    return {max, logits.sub(max).exp_().sum(1, /*keepdim=*/true)};
  }
  const cpu::Size size = {logits.size(0), logits.size(1)};
  RowSums sums = {logits.new_empty({size.rows, 1}), logits.new_empty({size.rows, 1})};
  cpu::SoftmaxSums(size, logits.contiguous().data_ptr<float>(), sums.max.data_ptr<float>(),
                   sums.sum.data_ptr<float>());
  return sums;
}

at::Tensor ScaledExponentials(const at::Tensor& logits, const at::Tensor& max,
                              const at::Tensor& factor) {
  if (!HasCpuKernels(logits)) return logits.sub(max).exp_().mul_(factor);
  at::Tensor result = logits.new_empty(logits.sizes());
  cpu::ScaledExponentials({logits.size(0), logits.size(1)}, logits.contiguous().data_ptr<float>(),
                          max.contiguous().data_ptr<float>(), factor.contiguous().data_ptr<float>(),
                          result.data_ptr<float>());
  return result;
}

}  // namespace lockstep
