#include "worker/nn/cross_entropy.h"

#include "ATen/ops/cat.h"
#include "common/topology/shard_spec.h"
#include "worker/kernels/autograd.h"
#include "worker/kernels/ops.h"

namespace lockstep {

at::Tensor VocabularyParallelCrossEntropy(Communicator& group, const at::Tensor& logits,
                                          const at::Tensor& targets, int64_t vocabulary) {
  // Apart from `scores` and `weights`, tensors are [tokens, 1].
  const Range own = EvenSplit(vocabulary, group.size(), group.rank());
  const at::Tensor wanted = targets.reshape({-1, 1}) - own.begin;
  const at::Tensor masked = wanted.lt(-own.begin);
  const at::Tensor column = wanted.clamp(0, own.size() - 1);
  const at::Tensor elsewhere = column.ne(wanted);

  const at::Tensor scores = logits.detach().to(WideType(logits.scalar_type()));
  const at::Tensor own_max = scores.amax(1, /*keepdim=*/true);
  const at::Tensor weights = (scores - own_max).exp_();

  // One collective carries every rank's maximum, sum and target score. They stay apart because
  // their log-sum-exp would round away the loss when the logits are large.
  const at::Tensor mine = at::cat({own_max, weights.sum(1, /*keepdim=*/true),
                                   scores.gather(1, column).masked_fill_(elsewhere, 0)});
  const at::Tensor all = mine.new_empty({group.size(), 3, scores.size(0), 1});
  group.AllGather(all, mine).Wait();
  const at::Tensor max = all.select(1, 0).amax(0);
  const at::Tensor sum = (all.select(1, 1) * (all.select(1, 0) - max).exp_()).sum(0);
  const at::Tensor losses = (sum.log() + (max - all.select(1, 2).sum(0))).masked_fill_(masked, 0);

  const at::Tensor to_probability = (own_max - max).exp_().div_(sum);
  return Differentiable(losses.squeeze(1), logits,
                        [=, dtype = logits.scalar_type()](const at::Tensor& gradient) {
                          const at::Tensor scale = gradient.unsqueeze(1).masked_fill(masked, 0);
                          return weights.mul_(to_probability * scale)
                              .scatter_add_(1, column, scale.neg().masked_fill_(elsewhere, 0))
                              .to(dtype);
                        });
}

}  // namespace lockstep
