#include "worker/nn/experts.h"

#include <numeric>

#include "ATen/ops/cat.h"
#include "ATen/ops/ones_like.h"
#include "worker/kernels/ops.h"
#include "worker/nn/regions.h"

namespace lockstep {
namespace {

at::Tensor AllToAll(Communicator& group, const at::Tensor& x, const Shape& taken,
                    const Shape& given) {
  const auto exchange = [&group](const at::Tensor& input, const Shape& in, const Shape& out) {
    const at::Tensor output = input.new_empty({std::reduce(in.begin(), in.end()), input.size(1)});
    group.AllToAll(output, input.contiguous(), in, out).Wait();
    return output;
  };
  return Differentiable(exchange(x.detach(), taken, given), x, [=](const at::Tensor& gradient) {
    return exchange(gradient, given, taken);
  });
}

// Row i of the result is row order[i] of x, and `inverse` undoes that.
at::Tensor Permute(const at::Tensor& x, const at::Tensor& order, const at::Tensor& inverse) {
  return Differentiable(
      x.detach().index_select(0, order), x,
      [inverse](const at::Tensor& gradient) { return gradient.index_select(0, inverse); });
}

}  // namespace

MixtureOfExperts::MixtureOfExperts(const BuildContext& build, const std::string& name,
                                   const Options& options)
    : options_(options),
      tp_(build.tp),
      group_(build.expert_group),
      router_(&build.Create(
          {{.spec = ShardSpec::Whole(name + ".gate.weight", {options.experts, options.hidden}),
            .initial = {.stddev = options.stddev},
            .copies = tp_.size(),
            .partial_gradient = true}})) {
  BuildContext inside = build;
  inside.in_expert = true;
  const LinearOptions linear = {.stddev = options.stddev};
  const Range own = EvenSplit(options.experts, group_->size(), group_->rank());
  for (int64_t expert = own.begin; expert < own.end; ++expert) {
    const std::string prefix = name + ".experts." + std::to_string(expert);
    experts_.push_back(
        {.up = {inside,
                options.hidden,
                {{prefix + ".w1", options.intermediate}, {prefix + ".w3", options.intermediate}},
                linear},
         .activation = Activation::kSwiGlu,
         .down = {inside, prefix + ".w2", options.intermediate, options.hidden, linear}});
  }
}

at::Tensor MixtureOfExperts::operator()(Context& context, const at::Tensor& x) const {
  const at::Tensor tokens = EnterRegion(tp_, x);
  const int64_t k = options_.top_k;
  const at::Tensor probabilities =
      Linear(context, tokens, *router_).softmax(1, WideType(x.scalar_type()));
  const auto [top, chosen] = probabilities.topk(k, 1);
  const at::Tensor gates = (top / top.sum(1, /*keepdim=*/true)).to(x.scalar_type());

  const Geometry& geometry = context.geometry;
  const at::Tensor choices = chosen.reshape({geometry.batch, -1});
  const at::Tensor counts = choices.new_zeros({geometry.batch, options_.experts})
                                .scatter_add_(1, choices, at::ones_like(choices));
  if (context.training && options_.balance_weight > 0) {
    const at::Tensor means = probabilities.view({geometry.batch, geometry.length, -1}).mean(1);
    const at::Tensor loss =
        (means * counts).sum() * (options_.balance_weight * static_cast<double>(options_.experts) /
                                  static_cast<double>(geometry.length));
    // Every tensor-parallel rank computes all of it, inside a region whose gradients are summed.
    context.auxiliary_losses.push_back(
        Differentiable(loss.detach(), loss,
                       [tp = tp_.size()](const at::Tensor& gradient) { return gradient / tp; }));
  }

  const at::Tensor order = chosen.flatten().argsort(/*stable=*/true, 0, /*descending=*/false);
  const at::Tensor inverse = order.argsort();
  const at::Tensor repeated = tokens.unsqueeze(1).expand({-1, k, -1}).flatten(0, 1);
  const at::Tensor outputs = Dispatch(context, Permute(repeated, order, inverse), counts.sum(0));
  const at::Tensor by_token = Permute(outputs, inverse, order).view({tokens.size(0), k, -1});
  return LeaveRegion(tp_, (by_token * gates.unsqueeze(2)).sum(1));
}

at::Tensor MixtureOfExperts::Dispatch(Context& context, const at::Tensor& rows,
                                      const at::Tensor& counts) const {
  const int ranks = group_->size();
  const auto local = static_cast<int64_t>(experts_.size());
  at::Tensor table = counts.new_empty({ranks, ranks, local});  // [sender, owner, expert]
  group_->AllGather(table, counts).Wait();
  table = table.cpu();
  const auto listed = [](const at::Tensor& numbers) {
    const at::Tensor flat = numbers.contiguous();
    return Shape(flat.data_ptr<int64_t>(), flat.data_ptr<int64_t>() + flat.numel());
  };
  const at::Tensor arriving = table.select(1, group_->rank());  // [sender, expert]
  const Shape given = listed(table[group_->rank()].sum(1));
  const Shape taken = listed(arriving.sum(1));

  // An expert without tokens runs too, on no rows, so that all ranks do the same in backward.
  Tensors pieces = AllToAll(*group_, rows, taken, given).split_with_sizes(listed(arriving));
  for (int64_t expert = 0; expert < local; ++expert) {
    Tensors inputs(ranks);
    for (int sender = 0; sender < ranks; ++sender) inputs[sender] = pieces[sender * local + expert];
    const Tensors outputs = experts_[expert]
                                .Local(context, at::cat(inputs))
                                .split_with_sizes(listed(arriving.select(1, expert)));
    for (int sender = 0; sender < ranks; ++sender)
      pieces[sender * local + expert] = outputs[sender];
  }
  return AllToAll(*group_, at::cat(pieces), given, taken);
}

}  // namespace lockstep
