#include "worker/nn/embedding.h"

#include <stdexcept>

#include "ATen/ops/arange.h"
#include "ATen/ops/embedding_dense_backward.h"
#include "worker/nn/regions.h"

namespace lockstep {
namespace {

const Parameter& SplitTable(const BuildContext& build, const std::string& name, const Shape& shape,
                            int dimension, double stddev) {
  if (shape[dimension] < build.tp.size()) {
    throw std::invalid_argument(name + " is too small to split over the tensor-parallel ranks");
  }
  const Range own = EvenSplit(shape[dimension], build.tp.size(), build.tp.rank());
  return build.Create({{.spec = ShardSpec::Slice(name + ".weight", shape, dimension, own),
                        .initial = {.stddev = stddev}}});
}

// ids: [tokens] -> their rows, with zeros where absent: [tokens, 1], if given, is true. Tokens
// pass no gradient where `dropped`, which includes the absent, is true. Autograd's own backward
// pass would make a gradient as large as the table for every microbatch.
at::Tensor Lookup(const Parameter& table, const at::Tensor& ids, const at::Tensor& absent = {},
                  const at::Tensor& dropped = {}) {
  const at::Tensor rows = table.value.index_select(0, ids);
  if (absent.defined()) rows.masked_fill_(absent, 0);
  return Differentiable(
      rows, at::Tensor(),
      [&table, ids, dropped](const at::Tensor& gradient) {
        const at::Tensor kept = dropped.defined() ? gradient.masked_fill(dropped, 0) : gradient;
        table.gradient.index_add_(0, ids, kept.to(table.gradient.scalar_type()));
        return at::Tensor();
      },
      table.trainable());
}

}  // namespace

VocabularyParallelEmbedding::VocabularyParallelEmbedding(const BuildContext& build,
                                                         const std::string& name, int64_t entries,
                                                         int64_t features, double stddev,
                                                         std::optional<int64_t> padding)
    : tp_(build.tp),
      weight_(&SplitTable(build, name, {entries, features}, 0, stddev)),
      padding_(padding) {}

at::Tensor VocabularyParallelEmbedding::operator()(Context& /*context*/,
                                                   const at::Tensor& ids) const {
  const Range own = weight_->shards[0].spec.box[0];
  const at::Tensor wanted = ids.flatten() - own.begin;
  const at::Tensor nearest = wanted.clamp(0, own.size() - 1);
  const at::Tensor absent = nearest.ne(wanted).unsqueeze(1);
  const at::Tensor dropped =
      padding_ ? absent.logical_or(ids.reshape({-1, 1}).eq(*padding_)) : absent;
  return LeaveRegion(tp_, Lookup(*weight_, nearest, absent, dropped));
}

FeatureParallelEmbedding::FeatureParallelEmbedding(const BuildContext& build,
                                                   const std::string& name, int64_t entries,
                                                   int64_t features, double stddev)
    : tp_(build.tp), weight_(&SplitTable(build, name, {entries, features}, 1, stddev)) {}

at::Tensor FeatureParallelEmbedding::operator()(Context& /*context*/, const at::Tensor& ids) const {
  return GatherFeatures(*tp_.group, Lookup(*weight_, ids.flatten()),
                        weight_->shards[0].spec.global_shape[1]);
}

PositionEmbedding::PositionEmbedding(const BuildContext& build, const std::string& name,
                                     int64_t positions, int64_t features, double stddev)
    : tp_(build.tp),
      weight_(&build.Replicated(name + ".weight", {positions, features}, {.stddev = stddev})) {}

at::Tensor PositionEmbedding::operator()(const Geometry& geometry) const {
  const auto rows = [geometry](const at::Tensor& table) {
    return table.narrow(0, geometry.offset, geometry.length);
  };
  // Lookup adds in no fixed order on a GPU, which would let the ranks' copies drift apart.
  const auto backward = [=, tp = tp_, &table = *weight_](const at::Tensor& gradient) {
    const at::Tensor all =
        table.gradient.new_zeros({geometry.batch, geometry.length, gradient.size(1)});
    LocalTokens(tp, all.flatten(0, 1)).copy_(gradient);
    rows(table.gradient).add_(all.sum(0));
    return at::Tensor();
  };
  return Differentiable(LocalTokens(tp_, rows(weight_->value).repeat({geometry.batch, 1})),
                        at::Tensor(), backward, weight_->trainable());
}

at::Tensor PositionEmbedding::operator()(const Context& context) const {
  const at::Tensor& starts = context.document_starts;
  if (!starts.defined()) return (*this)(context.geometry);
  const int64_t first = context.geometry.offset;
  const int64_t end = first + context.geometry.length;
  const at::Tensor positions =
      LocalTokens(tp_, at::arange(first, end, starts.options()).sub(starts).flatten());
  // Unlike Lookup, this adds in a fixed order on every device.
  const auto backward = [positions, end, &table = *weight_](const at::Tensor& gradient) {
    table.gradient.narrow(0, 0, end).add_(
        at::embedding_dense_backward(gradient.to(table.gradient.scalar_type()), positions, end,
                                     /*padding_idx=*/-1, /*scale_grad_by_freq=*/false));
    return at::Tensor();
  };
  return Differentiable(weight_->value.index_select(0, positions), at::Tensor(), backward,
                        weight_->trainable());
}

}  // namespace lockstep
