// The real worker with one more kind of block, `trouble`, which changes nothing but misbehaves on
// demand. In every forward pass it reads the file that is named after its pid in option `folder`:
//
//   hang    The training thread never comes back. The file is removed, so it happens once.
//   slow    The pass takes 50 ms longer.
//   hog     It asks for more memory than any machine has.
//
// If the folder has a file `pace`, every pass takes 5 ms longer, so that waiting tests cost little.
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "absl/time/clock.h"
#include "worker/daemon/worker_main.h"
#include "worker/trainer/torch_engine.h"

namespace lockstep {
namespace {

void Misbehave(const std::filesystem::path& folder, const at::Tensor& x) {
  const std::filesystem::path file = folder / std::to_string(getpid());
  std::string order;
  std::ifstream(file) >> order;
  if (order == "hang" && std::filesystem::remove(file)) absl::SleepFor(absl::InfiniteDuration());
  if (order == "slow") absl::SleepFor(absl::Milliseconds(50));
  if (order == "hog") x.new_empty({int64_t{1} << 50});
  if (std::filesystem::exists(folder / "pace")) absl::SleepFor(absl::Milliseconds(5));
}

BlockDefinition Trouble(BlockOptions& options) {
  const std::filesystem::path folder = options.Text("folder");
  const TensorType type =
      TensorType::Activations(options.settings().dtype, options.Size("hidden_size"));
  const auto build = [folder](const BuildContext& /*context*/) -> Block {
    return [folder](Context& /*context*/, const Tensors& inputs) {
      Misbehave(folder, inputs[0]);
      return Tensors{inputs[0].clone()};
    };
  };
  return {.inputs = {{"x", type}}, .outputs = {{"y", type}}, .build = build};
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  lockstep::BlockRegistry blocks = lockstep::BuiltInBlocks();
  blocks["trouble"] = lockstep::Trouble;
  return lockstep::WorkerMain(argc, argv, lockstep::TorchEngineFactory(blocks));
}
