#include "worker/doctor/trials.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>

#include "absl/strings/str_cat.h"
#include "common/base/hash.h"
#include "common/job/model_size.h"
#include "common/job/resolve.h"
#include "worker/trainer/errors.h"
#include "worker/trainer/trainer.h"

namespace lockstep {
namespace {

constexpr int kSteps = 4;
constexpr double kTolerance = 1e-4;

// Each sample counts up from somewhere, which there is something to learn from.
class Counting final : public Dataset {
 public:
  int64_t size() const override { return 1 << 20; }

  absl::Status Read(int64_t index, std::span<int64_t> tokens,
                    std::span<int64_t> targets) const override {
    const uint64_t first = Hash(0, index);
    for (size_t i = 0; i < tokens.size(); ++i) {
      tokens[i] = static_cast<int64_t>((first + i) % 256);
      targets[i] = (tokens[i] + 1) % 256;
    }
    return absl::OkStatus();
  }
};

struct Size {
  int vocabulary = 256;
  int hidden = 128;
  int layers = 2;
  int sequence = 32;
  int micro_batch = 1;
  int batch = 2;
};

v1::JobSpec JobOf(const Size& size, int ranks, const std::string& precision) {
  v1::JobSpec job;
  auto& llama = *job.mutable_model()->mutable_llama();
  llama.set_vocab_size(size.vocabulary);
  llama.set_hidden_size(size.hidden);
  llama.set_intermediate_size(size.hidden * 11 / 4);
  llama.set_num_hidden_layers(size.layers);
  llama.set_num_attention_heads(size.hidden / 64);
  llama.set_num_key_value_heads(size.hidden / 128);
  job.mutable_data()->add_train()->set_path("/dev/null");  // A job needs one, but it is not read.
  job.mutable_data()->set_sequence_length(size.sequence);
  job.mutable_parallelism()->set_dp(ranks);
  job.mutable_parallelism()->set_zero_stage(ranks > 1 ? 1 : 0);
  job.mutable_training()->set_steps(kSteps);
  job.mutable_training()->set_global_batch_size(size.batch);
  job.mutable_training()->set_micro_batch_size(size.micro_batch);
  job.mutable_training()->set_precision(precision);
  return OrThrow(ResolveJob(job));
}

std::vector<v1::StepMetrics> Train(const v1::JobSpec& job, Fabric& fabric) {
  Trainer trainer(job, fabric, BuiltInBlocks(), {.data = std::make_shared<Counting>()});
  std::vector<v1::StepMetrics> steps(kSteps);
  for (v1::StepMetrics& step : steps) step = trainer.Step(Marker(fabric.device()), false).Read();
  return steps;
}

std::vector<v1::StepMetrics> TrainAlone(const v1::JobSpec& job, Backend& backend) {
  Fabric alone(backend, OrThrow(Mesh::Create({})), /*rank=*/0, "doctor");
  return Train(job, alone);
}

}  // namespace

std::vector<v1::StepMetrics> TrainTiny(Backend& backend) {
  return TrainAlone(JobOf({}, 1, "fp32"), backend);
}

std::vector<v1::StepMetrics> TrainTiny(Fabric& fabric) {
  const int ranks = fabric.mesh().size();
  return Train(JobOf({.batch = 2 * ranks}, ranks, "fp32"), fabric);
}

double CompareWithCpu(const std::vector<v1::StepMetrics>& steps, int ranks) {
  const std::vector<v1::StepMetrics> expected = TrainAlone(
      JobOf({.micro_batch = 2 * ranks, .batch = 2 * ranks}, 1, "fp32"), *NewCpuBackend(""));
  double largest = 0;
  for (int i = 0; i < kSteps; ++i) {
    const auto compare = [&](const char* what, double found, double wanted) {
      const double error = std::abs(found / wanted - 1);
      if (std::isnan(error) || error > kTolerance) {
        throw std::runtime_error(absl::StrCat("the ", what, " of step ", i + 1, " is ", found,
                                              ", but ", wanted, " on one CPU rank"));
      }
      largest = std::max(largest, error);
    };
    compare("loss", steps.at(i).loss(), expected[i].loss());
    compare("gradient norm", steps.at(i).grad_norm(), expected[i].grad_norm());
  }
  return largest;
}

TrainingFigures MeasureTraining(Backend& backend) {
  const bool gpu = backend.device().is_cuda();
  const bool lacks_bf16 = backend.PeakFlops(at::kBFloat16) == 0 && backend.PeakFlops(at::kHalf) > 0;
  const at::ScalarType dtype = !gpu ? at::kFloat : lacks_bf16 ? at::kHalf : at::kBFloat16;
  const std::string precision = !gpu ? "fp32" : lacks_bf16 ? "fp16" : "bf16";
  const Size size = gpu ? Size{16384, 2048, 4, 2048, 2, 16} : Size{2048, 256, 4, 256, 2, 4};
  const v1::JobSpec job = JobOf(size, 1, precision);

  double rate = 0;
  for (const v1::StepMetrics& step : TrainAlone(job, backend)) {
    if (!std::isfinite(step.loss())) {
      throw std::runtime_error(absl::StrCat("the loss of step ", step.step(), " is ", step.loss()));
    }
    rate = std::max(rate, step.tokens_per_second());
  }
  const double peak = backend.PeakFlops(dtype);
  return {.precision = precision,
          .parameters = SizeOf(job.model())->parameters(),
          .tokens_per_second = rate,
          .mfu = peak > 0 ? rate * TrainingFlopsPerToken(job) / peak : 0};
}

}  // namespace lockstep
