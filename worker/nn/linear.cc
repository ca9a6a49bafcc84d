#include "worker/nn/linear.h"

#include <utility>

#include "ATen/ops/cat.h"
#include "worker/kernels/ops.h"
#include "worker/nn/regions.h"

namespace lockstep {
namespace {

// With a `region`, x enters it first. Doing that here lets the sum of the input's gradient overlap
// the weight's gradient, and under sequence parallelism keeps only this rank's tokens of x.
at::Tensor Product(Context& context, const at::Tensor& x, const Parameter& weight,
                   const Parameter* bias, const std::optional<TensorParallel>& region) {
  const auto input = [region, kept = x.variable_data()] {
    return region ? StartGatheringTokens(*region, kept) : Arriving{kept, {}};
  };
  const at::Tensor y =
      MatrixProduct(input().Wait(), weight.value.t(), bias ? bias->value : at::Tensor());

  const bool train_bias = bias != nullptr && bias->trainable();
  const auto backward = [=, &weight, queue = context.weight_gradients,
                         wanted = x.requires_grad()](const at::Tensor& dy) {
    Arriving dx;
    if (wanted) dx.tensor = MatrixProduct(dy, weight.value);
    if (wanted && region) dx = StartSumming(*region, dx.tensor);
    const auto accumulate = [=, &weight] {
      if (weight.trainable()) AccumulateProduct(weight.gradient, dy.t(), input().Wait());
      if (train_bias) bias->gradient.add_(dy.sum(0, false, bias->gradient.scalar_type()));
    };
    if (queue != nullptr) {
      queue->Add(accumulate);
    } else {
      accumulate();
    }
    return dx.Wait();
  };
  return Differentiable(y, x, backward, weight.trainable() || train_bias);
}

Range SplitInUnits(int64_t total, int64_t unit, int parts, int index) {
  const Range units = EvenSplit(total / unit, parts, index);
  return {units.begin * unit, units.end * unit};
}

}  // namespace

at::Tensor Linear(Context& context, const at::Tensor& x, const Parameter& weight,
                  const Parameter* bias) {
  return Product(context, x, weight, bias, std::nullopt);
}

at::Tensor AddBias(const at::Tensor& x, const Parameter& bias) {
  const auto row = [n = x.size(1)](const at::Tensor& tensor) { return tensor.view({-1, n})[0]; };
  const auto backward = [&bias, row](const at::Tensor& dy) {
    if (bias.trainable()) row(bias.gradient).add_(dy.sum(0, false, bias.gradient.scalar_type()));
    return dy;
  };
  return Differentiable(x.detach() + row(bias.value), x, backward, bias.trainable());
}

ReplicatedLinear::ReplicatedLinear(const BuildContext& build, const std::string& name,
                                   int64_t inputs, int64_t outputs, const LinearOptions& options)
    : weight_(&build.Replicated(name + ".weight", {outputs, inputs}, {.stddev = options.stddev})),
      bias_(options.bias ? &build.Replicated(name + ".bias", {outputs}, {}) : nullptr) {}

ColumnParallelLinear::ColumnParallelLinear(const BuildContext& build, int64_t inputs,
                                           const std::vector<Chunk>& chunks,
                                           const LinearOptions& options)
    : tp_(build.tp) {
  std::vector<ParameterShard> weights;
  std::vector<ParameterShard> biases;
  for (const Chunk& chunk : chunks) {
    const Range part = SplitInUnits(chunk.rows.size(), chunk.unit, tp_.size() / chunk.copies,
                                    tp_.rank() / chunk.copies);
    const Range rows = {chunk.rows.begin + part.begin, chunk.rows.begin + part.end};
    const auto shard = [&](const char* suffix, Shape shape, double stddev) {
      return ParameterShard{
          .spec = ShardSpec::Slice(chunk.name + suffix, std::move(shape), 0, rows),
          .initial = {.stddev = stddev},
          .copies = chunk.copies,
          .partial_gradient = chunk.copies > 1};
    };
    weights.push_back(shard(".weight", {chunk.outputs, inputs}, options.stddev));
    biases.push_back(shard(".bias", {chunk.outputs}, 0));
    chunk_sizes_.push_back(chunk.rows.size());
  }
  weight_ = &build.Create(std::move(weights));
  if (options.bias) bias_ = &build.Create(std::move(biases));
}

ColumnParallelLinear::ColumnParallelLinear(const TensorParallel& tp, const Parameter& weight,
                                           const Parameter* bias)
    : tp_(tp), weight_(&weight), bias_(bias), chunk_sizes_{weight.shards[0].spec.global_shape[0]} {}

at::Tensor ColumnParallelLinear::operator()(Context& context, const at::Tensor& x) const {
  return Product(context, x, *weight_, bias_, tp_);
}

at::Tensor ColumnParallelLinear::Gathered(Context& context, const at::Tensor& x) const {
  Shape local_sizes;
  for (const ParameterShard& shard : weight_->shards)
    local_sizes.push_back(shard.spec.box[0].size());
  Tensors parts = (*this)(context, x).split_with_sizes(local_sizes, 1);
  for (size_t i = 0; i < parts.size(); ++i) {
    parts[i] = GatherFeatures(*tp_.group, parts[i], chunk_sizes_[i]);
  }
  return at::cat(parts, 1);
}

RowParallelLinear::RowParallelLinear(const BuildContext& build, const std::string& name,
                                     int64_t inputs, int64_t outputs, const LinearOptions& options,
                                     int64_t unit)
    : tp_(build.tp),
      weight_(&build.Create(
          {{.spec = ShardSpec::Slice(name + ".weight", {outputs, inputs}, 1,
                                     SplitInUnits(inputs, unit, tp_.size(), tp_.rank())),
            .initial = {.stddev = options.stddev}}})),
      bias_(options.bias ? &build.Replicated(name + ".bias", {outputs}, {}) : nullptr) {}

at::Tensor RowParallelLinear::operator()(Context& context, const at::Tensor& x) const {
  const at::Tensor y = LeaveRegion(tp_, Local(context, x));
  return bias_ != nullptr ? AddBias(y, *bias_) : y;
}

at::Tensor RowParallelLinear::Scattered(Context& context, const at::Tensor& x) const {
  return (*this)(context, ScatterFeatures(*tp_.group, x));
}

}  // namespace lockstep
