#include "worker/trainer/step_outcome.h"

#include <array>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "ATen/ops/stack.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/job/job.h"

namespace lockstep {
namespace {

at::Tensor StartCopyToHost(const StepOutcome::Figures& figures) {
  const at::Tensor all = at::stack(
      {figures.loss, figures.grad_norm, figures.auxiliary_loss, figures.auxiliary_terms,
       figures.loss_scale, figures.skipped_steps, figures.hopeless_steps,
       figures.validation_loss.defined() ? figures.validation_loss : figures.loss.new_zeros({})});
  return HostBuffer(all.sizes(), at::kDouble, all.device()).copy_(all, /*non_blocking=*/true);
}

}  // namespace

StepOutcome::StepOutcome(const v1::JobSpec& job, int step, const Figures& figures, Marker started,
                         Marker updated)
    : job_(&job),
      step_(step),
      evaluated_(figures.validation_loss.defined()),
      started_(std::move(started)),
      updated_(std::move(updated)),
      numbers_(StartCopyToHost(figures)),
      finished_(figures.loss.device()) {}

v1::StepMetrics StepOutcome::Read() const {
  finished_.Wait();
  std::array<double, 8> numbers{};
  std::memcpy(numbers.data(), numbers_.data_ptr(), sizeof numbers);
  const auto [loss, grad_norm, auxiliary_loss, auxiliary_terms, loss_scale, skipped_steps,
              hopeless_steps, validation_loss] = numbers;

  const v1::TrainingSpec& training = job_->training();
  const bool scaled = training.precision() == "fp16";
  if (hopeless_steps > 0 && hopeless_steps >= training.max_skipped_steps()) {
    throw std::runtime_error(
        absl::StrCat("step ", step_, ": the gradients have been NaN or infinite for ",
                     hopeless_steps, " steps in a row (training.max_skipped_steps)",
                     scaled ? absl::StrCat(", even at the smallest loss scale, ", loss_scale) : "",
                     "; try a lower optimizer.learning_rate", scaled ? ", or bf16" : ""));
  }

  v1::StepMetrics metrics;
  metrics.set_step(step_);
  metrics.set_loss(loss);
  metrics.set_grad_norm(grad_norm);
  metrics.set_learning_rate(LearningRate(job_->optimizer(), step_));
  metrics.set_tokens_per_second(static_cast<double>(training.global_batch_size()) *
                                job_->data().sequence_length() / updated_.SecondsSince(started_));
  metrics.set_time(absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()));
  metrics.set_skipped_steps(static_cast<int>(skipped_steps));
  if (evaluated_) metrics.set_validation_loss(validation_loss);
  if (auxiliary_terms > 0) metrics.set_auxiliary_loss(auxiliary_loss);
  if (scaled) metrics.set_loss_scale(loss_scale);
  return metrics;
}

}  // namespace lockstep
