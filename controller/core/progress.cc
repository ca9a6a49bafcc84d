#include "controller/core/progress.h"

#include <algorithm>
#include <cmath>

namespace lockstep {
namespace {

constexpr size_t kTimedSteps = 8;

}  // namespace

Progress::Progress(const v1::JobSpec& job, int ranks, int start_step)
    : job_(job), ranks_(ranks, {.step = start_step}), step_(start_step), granted_(start_step) {}

bool Progress::Absorb(int rank, const v1::AttemptReport& report) {
  bool changed = false;
  if (rank == 0 && !listening_ && (report.listening() || report.ready())) {
    listening_ = changed = true;
  }
  if (report.ready() && !ranks_[rank].ready) {
    ranks_[rank].ready = changed = true;
    ++ready_ranks_;
  }
  for (const v1::StepMetrics& metrics : report.steps()) changed |= AbsorbStep(rank, metrics);
  for (const v1::SaveResult& result : report.saves()) {
    const auto save = saves_.find(result.step());
    if (save != saves_.end()) changed |= save->second.emplace(rank, result).second;
  }
  return changed;
}

bool Progress::AbsorbStep(int rank, const v1::StepMetrics& metrics) {
  if (ranks_[rank].step >= granted_ || metrics.step() != ranks_[rank].step + 1) return false;
  ranks_[rank].step = metrics.step();
  OpenStep& open = open_steps_[metrics.step()];
  const double memory = std::max(open.metrics.peak_memory_mib(), metrics.peak_memory_mib());
  if (rank == 0) open.metrics = metrics;
  open.metrics.set_peak_memory_mib(memory);
  ++open.reports;
  return true;
}

std::vector<v1::StepMetrics> Progress::TakeSteps() {
  std::vector<v1::StepMetrics> steps;
  while (!open_steps_.empty() && open_steps_.begin()->second.reports == ranks_.size()) {
    steps.push_back(std::move(open_steps_.begin()->second.metrics));
    open_steps_.erase(open_steps_.begin());
    ++step_;
    if (WillSave(step_) && !std::isfinite(steps.back().grad_norm())) skipped_saves_.insert(step_);
    step_times_.push_back(steps.back().time());
    if (step_times_.size() > kTimedSteps) step_times_.pop_front();
  }
  return steps;
}

std::vector<std::vector<v1::SaveResult>> Progress::TakeSaves() {
  std::vector<std::vector<v1::SaveResult>> complete;
  while (!saves_.empty()) {
    auto& [step, results] = *saves_.begin();
    // A checkpoint waits for its step's metrics, which a restart from it would never produce.
    if (step > step_ || results.size() < ranks_.size()) break;
    complete.emplace_back();
    for (auto& [rank, result] : results) complete.back().push_back(std::move(result));
    last_taken_save_ = step;
    saves_.erase(saves_.begin());
  }
  return complete;
}

double Progress::StepSeconds() const {
  if (step_times_.size() < 2) return 0;
  const double seconds =
      (step_times_.back() - step_times_.front()) / static_cast<double>(step_times_.size() - 1);
  return std::isfinite(seconds) ? std::max(seconds, 0.0) : 0;
}

bool Progress::IsDue(int step, int every) const {
  return step == job_.training().steps() || (every > 0 && step % every == 0);
}

void Progress::Grant(int limit) {
  if (!ready()) return;
  const double seconds = StepSeconds();
  const int window =
      seconds > 0
          ? static_cast<int>(std::clamp<double>(kWindowSeconds / seconds, kMinWindow, kMaxWindow))
          : kMinWindow;
  while (granted_ < limit && granted_ - step_ < window) {
    ++granted_;
    if (!job_.checkpoint().directory().empty() &&
        IsDue(granted_, job_.checkpoint().every_steps())) {
      saves_.try_emplace(granted_);
    }
  }
}

int Progress::SaveAtNextGrant() { return saves_.try_emplace(granted_ + 1).first->first; }

std::vector<int> Progress::SaveSteps() const {
  std::vector<int> steps;
  steps.reserve(saves_.size());
  for (const auto& [step, results] : saves_) steps.push_back(step);
  return steps;
}

void Progress::Fill(v1::Assignment& assignment) const {
  assignment.set_granted_step(granted_);
  assignment.set_acknowledged_step(step_);
  assignment.set_acknowledged_save(last_taken_save_);
  for (int step = step_; step < granted_;) {
    ++step;
    if (WillSave(step)) assignment.add_save_steps(step);
    if (!job_.data().validation().empty() && IsDue(step, job_.training().evaluate_every_steps())) {
      assignment.add_evaluate_steps(step);
    }
  }
}

}  // namespace lockstep
