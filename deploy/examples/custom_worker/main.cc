// A worker with one more kind of block. docs/models.md walks through it.

#include "ATen/ops/relu.h"
#include "worker/daemon/worker_main.h"
#include "worker/trainer/torch_engine.h"

namespace lockstep {
namespace {

// y = x + gain * down(relu(up(norm(x)))^2), with a gain for each feature.
BlockDefinition SquaredReluMlp(BlockOptions& options) {
  const std::string name = options.name();
  const int hidden = options.Size("hidden_size");
  const int inner = options.Size("intermediate_size", 4 * hidden);
  const TensorType activations = TensorType::Activations(options.settings().dtype, hidden);

  const auto build = [=](const BuildContext& context) -> Block {
    const Norm norm = Norm::RmsNorm(context, name + ".norm", hidden, 1e-6);
    const ColumnParallelLinear up(context, hidden, {{name + ".up", inner}});
    const RowParallelLinear down(context, name + ".down", inner, hidden);
    const Parameter* gain = &context.Replicated(name + ".gain", {hidden}, {.mean = 1});

    return [=](Context& run, const Tensors& inputs) {
      const at::Tensor& x = inputs[0];
      const at::Tensor branch = down(run, at::relu(up(run, norm(run, x))).square());
      return Tensors{x + Track(*gain) * branch};
    };
  };
  return {.inputs = {{"x", activations}},
          .outputs = {{"y", activations}},
          .cost = 2.0 * hidden * inner,
          .build = build};
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  lockstep::BlockRegistry blocks = lockstep::BuiltInBlocks();
  blocks["squared_relu_mlp"] = lockstep::SquaredReluMlp;
  return lockstep::WorkerMain(argc, argv, lockstep::TorchEngineFactory(blocks));
}
