#include "worker/nn/cross_entropy.h"

#include "ATen/ops/cat.h"
#include "common/topology/shard_spec.h"
#include "worker/kernels/autograd.h"
#include "worker/kernels/softmax.h"

namespace lockstep {

at::Tensor VocabularyParallelCrossEntropy(Communicator& group, const at::Tensor& logits,
                                          const at::Tensor& targets, int64_t vocabulary) {
  // Apart from `scores`, tensors are [tokens, 1].
  const Range own = EvenSplit(vocabulary, group.size(), group.rank());
  const at::Tensor wanted = targets.reshape({-1, 1}) - own.begin;
  const at::Tensor masked = wanted.lt(-own.begin);
  const at::Tensor column = wanted.clamp(0, own.size() - 1);
  const at::Tensor elsewhere = column.ne(wanted);

  const at::Tensor scores = logits.detach();
  const auto [own_max, own_sum] = SoftmaxSums(scores);

  // One collective carries every rank's maximum, sum and target score. They stay apart because
  // their log-sum-exp would round away the loss when the logits are large.
  const at::Tensor mine =
      at::cat({own_max, own_sum,
               scores.gather(1, column).masked_fill_(elsewhere, 0).to(own_max.scalar_type())});
  const at::Tensor all = mine.new_empty({group.size(), 3, scores.size(0), 1});
  group.AllGather(all, mine).Wait();
  const at::Tensor max = all.select(1, 0).amax(0);
  const at::Tensor sum = (all.select(1, 1) * (all.select(1, 0) - max).exp_()).sum(0);
  const at::Tensor losses = (sum.log() + (max - all.select(1, 2).sum(0))).masked_fill_(masked, 0);

  return Differentiable(losses.squeeze(1), logits, [=](const at::Tensor& gradient) {
    const at::Tensor scale = gradient.unsqueeze(1).masked_fill(masked, 0);
    return ScaledExponentials(scores, max, scale / sum)
        .scatter_add_(1, column, scale.neg().masked_fill_(elsewhere, 0))
        .to(scores.scalar_type());
  });
}

}  // namespace lockstep
