// What one bf16 Llama layer asks of a GPU and of its host, forward and backward, with the CUDA
// kernels under the emulator. Products and attention do nothing here. Prints JSON.
//
// Usage: layer_bench traffic|host LLAMA TOKENS, where LLAMA is the inside of a YAML mapping.

#include <chrono>
#include <iostream>
#include <limits>
#include <string>

#include "ATen/core/dispatch/Dispatcher.h"
#include "ATen/ops/empty_like.h"
#include "ATen/record_function.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "tests/parity/harness.h"
#include "torch/library.h"
#include "worker/kernels/cuda/table.h"
#include "worker/kernels/emulator/emulator.h"

namespace lockstep {
namespace {

using at::Tensor;

void IdleLibraries(torch::Library& aten) {
  aten.impl("mm",
            [](const Tensor& a, const Tensor& b) { return a.new_empty({a.size(0), b.size(1)}); });
  aten.impl("addmm.dtype_out",
            [](const Tensor&, const Tensor&, const Tensor&, at::ScalarType, const at::Scalar&,
               const at::Scalar&, Tensor& out) -> Tensor& { return out; });
  aten.impl("_scaled_dot_product_flash_attention_for_cpu",
            [](const Tensor& query, const Tensor&, const Tensor&, double, bool,
               const std::optional<Tensor>&, std::optional<double>) {
              return std::tuple(at::empty_like(query), query.new_empty({1}));
            });
  aten.impl(
      "_scaled_dot_product_flash_attention_for_cpu_backward",
      [](const Tensor&, const Tensor& query, const Tensor& key, const Tensor& value, const Tensor&,
         const Tensor&, double, bool, const std::optional<Tensor>&, std::optional<double>) {
        return std::tuple(at::empty_like(query), at::empty_like(key), at::empty_like(value));
      });
}

// Counts this thread's launches, and the bytes of all but products and attention. Of our kernels
// that is each sector that they read and each that they write; of libtorch's, their tensors.
class Meter final : public emulator::Observer {
 public:
  Meter() {
    emulator::Current().options = {.observer = this};
    const auto begin = [](const at::RecordFunction& call) {
      Current().Begin(call);
      return std::unique_ptr<at::ObserverContext>();
    };
    const auto end = [](const at::RecordFunction& call, at::ObserverContext*) {
      Current().End(call);
    };
    handle_ = at::addThreadLocalCallback(
        at::RecordFunctionCallback(begin, end).needsInputs(true).needsOutputs(true));
  }
  ~Meter() override {
    at::removeCallback(handle_);
    emulator::Current().options = {};
  }

  void OnLaunch() override {
    ++launches;
    sectors_.clear();
  }
  void OnAccess(const void* at, int /*bytes*/, bool write) override {
    if (sectors_.insert(reinterpret_cast<uintptr_t>(at) / kSector * 2 + write).second)
      bytes += kSector;
  }

  double launches = 0;
  double bytes = 0;

 private:
  static constexpr int kSector = 32;  // What a GPU's memory moves at once.

  static Meter& Current() { return static_cast<Meter&>(*emulator::Current().options.observer); }

  static bool Launches(const at::RecordFunction& call) {
    const std::optional<c10::OperatorName> name = call.operator_name();
    if (!name || absl::StrContains(name->name, "empty") || name->name == "aten::_fused_sdp_choice")
      return false;
    const c10::OperatorHandle op = *c10::Dispatcher::singleton().findOp(*name);
    const auto& results = op.schema().returns();
    const bool view = !results.empty() && results[0].alias_info() != nullptr &&
                      !results[0].alias_info()->isWrite();
    return !view && !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
  }

  void Begin(const at::RecordFunction& call) {
    if (running_ != nullptr || !Launches(call)) return;
    running_ = &call;
    ++launches;
    Add(call, call.inputs());
  }
  void End(const at::RecordFunction& call) {
    if (running_ != &call) return;
    Add(call, call.outputs());
    running_ = nullptr;
  }
  void Add(const at::RecordFunction& call, const auto& values) {
    if (absl::EndsWith(call.name(), "mm") || absl::StrContains(call.name(), "attention")) return;
    for (const c10::IValue& value : values) {
      if (value.isTensor() && value.toTensor().defined()) bytes += value.toTensor().nbytes();
    }
  }

  at::CallbackHandle handle_;
  const at::RecordFunction* running_ = nullptr;
  absl::flat_hash_set<uintptr_t> sectors_;
};

struct Cost {
  double launches = 0;
  double bytes = 0;
  double seconds = std::numeric_limits<double>::infinity();
};

Cost StepCost(bool traffic, const std::string& llama, int tokens, int layers, int microbatches) {
  const v1::JobSpec job = SmallJob(
      absl::StrCat("{llama: {vocab_size: 256, num_hidden_layers: ", layers, ", ", llama, "}}"),
      {absl::StrCat("{data: {sequence_length: ", tokens, "}, optimizer: {name: sgd}, training: ",
                    "{precision: bf16, global_batch_size: ", microbatches, "}}")});
  Cost cost;
  const auto body = [&](Fabric& fabric) {
    emulator::Current().options = {.most_blocks = 0};
    Trainer trainer(job, fabric, BuiltInBlocks(), {});
    const auto step = [&] { trainer.Step(Marker(fabric.device()), /*evaluate=*/false); };
    if (traffic) {
      const Meter meter;
      step();
      cost = {meter.launches, meter.bytes, 0};
      return;
    }
    for (int i = 0; i < 50; ++i) {
      const auto start = std::chrono::steady_clock::now();
      step();
      const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
      cost.seconds = std::min(cost.seconds, took.count());
    }
  };
  RunRanks({}, body, {.nccl_rules = false});
  return cost;
}

int Main(bool traffic, const std::string& llama, int tokens) {
  // The kernels are checked while the libraries still work.
  for (const KernelVerdict& verdict : KernelVerdicts(c10::kCPU)) {
    TORCH_CHECK(verdict.problem.empty(), verdict.name, ": ", verdict.problem);
  }
  torch::Library aten(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  IdleLibraries(aten);

  // Differences leave out what is done once a step, and what the ends of the model do.
  const int layers = traffic ? 1 : 32;
  const int microbatches = traffic ? 1 : 8;
  Cost layer = {0, 0, 0};
  for (const int more_layers : {0, 1}) {
    for (const int more_microbatches : {0, 1}) {
      const Cost cost = StepCost(traffic, llama, tokens, 1 + more_layers * layers,
                                 1 + more_microbatches * microbatches);
      const double weight =
          (more_layers == more_microbatches ? 1.0 : -1.0) / (layers * microbatches);
      for (const auto figure : {&Cost::launches, &Cost::bytes, &Cost::seconds}) {
        layer.*figure += weight * cost.*figure;
      }
    }
  }
  std::cout << R"({"launches": )" << layer.launches << R"(, "bytes": )" << layer.bytes
            << R"(, "seconds": )" << layer.seconds << "}\n";
  return 0;
}

}  // namespace

const DeviceKernels* LinkedKernels() {
  static const DeviceKernels linked = [] {
    Kernels kernels = cuda::Table();
    // It is no part of a layer, and following its reads would take minutes.
    kernels.sum_of_squares = CpuKernels().sum_of_squares;
    return DeviceKernels{c10::kCPU, kernels};
  }();
  return &linked;
}

}  // namespace lockstep

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  return lockstep::Main(argv[1] == std::string("traffic"), argv[2], std::stoi(argv[3]));
}
