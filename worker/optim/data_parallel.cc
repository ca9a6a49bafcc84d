#include "worker/optim/data_parallel.h"

#include <set>
#include <stdexcept>

#include "worker/kernels/autograd.h"

namespace lockstep {

std::deque<DataParallel::Adopted> DataParallel::Adopt(const NamedTensors& state,
                                                      Communicator& group) {
  std::deque<Adopted> adopted;
  std::set<const void*> seen;
  for (const auto& [name, tensor] : state) {
    if (!tensor.defined() || !seen.insert(tensor.unsafeGetTensorImpl()).second) continue;
    const at::Tensor value = tensor.variable_data().contiguous();
    group.Broadcast(value, /*root=*/0).Wait();
    tensor.variable_data().copy_(value);
    if (!tensor.requires_grad()) continue;
    adopted.push_back(
        {.leaf = tensor,
         .parameter = {.shards = {{ShardSpec::Whole(name, value.sizes().vec())}}, .value = value}});
  }
  if (adopted.empty()) throw std::invalid_argument("no tensor of the module requires a gradient");
  return adopted;
}

std::vector<Parameter*> DataParallel::Parameters() {
  std::vector<Parameter*> parameters;
  parameters.reserve(adopted_.size());
  for (Adopted& adopted : adopted_) parameters.push_back(&adopted.parameter);
  return parameters;
}

DataParallel::DataParallel(const NamedTensors& state, Communicator& group, const Options& options)
    : group_(&group),
      accumulation_steps_(options.accumulation_steps),
      adopted_(Adopt(state, group)),
      device_(adopted_.front().leaf.device()),
      buckets_(MakeBuckets(Parameters(), {.data = &group}, options.buckets)),
      reducer_(buckets_, *solo_),
      optimizer_(buckets_, device_, options.optimizer),
      guard_(device_, options.max_gradient_norm, std::nullopt) {
  for (Adopted& adopted : adopted_) {
    adopted.leaf.set_data(adopted.parameter.value);
    adopted.leaf.mutable_grad().reset();
    SetGradientHook(adopted.leaf, [this, &adopted] { Collect(adopted); });
  }
}

DataParallel::~DataParallel() {
  for (const Adopted& adopted : adopted_) SetGradientHook(adopted.leaf, nullptr);
}

void DataParallel::Collect(Adopted& adopted) {
  const at::Tensor gradient = std::exchange(adopted.leaf.mutable_grad(), {});
  if (++adopted.passes > accumulation_steps_) {
    throw std::logic_error(adopted.parameter.name() +
                           " got more gradients in a step than accumulation_steps");
  }
  if (gradient.defined()) adopted.parameter.gradient.add_(gradient, 1.0 / group_->size());
  if (adopted.passes == accumulation_steps_) reducer_.MarkReady(adopted.parameter);
}

at::Tensor DataParallel::Step(double learning_rate) {
  reducer_.Finish();
  const at::Tensor squared_norm = reducer_.SquaredNorm(device_);
  group_->AllReduce(squared_norm).Wait();
  const GradientGuard::Verdict verdict = guard_.Judge(squared_norm);
  optimizer_.Step(learning_rate, verdict.divisor, verdict.skip);
  optimizer_.AwaitAll();
  reducer_.BeginStep();
  for (Adopted& adopted : adopted_) adopted.passes = 0;
  return verdict.norm;
}

}  // namespace lockstep
