#include "worker/daemon/agent.h"

#include <chrono>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "common/base/log.h"

namespace lockstep {
namespace {

constexpr size_t kMaxErrorBytes = 4000;
constexpr int kFirstHeartbeatMs = 1000;

template <typename Message>
void DropThrough(int step, google::protobuf::RepeatedPtrField<Message>& messages) {
  const auto kept =
      absl::c_find_if(messages, [step](const Message& message) { return message.step() > step; });
  messages.erase(messages.begin(), kept);
}

}  // namespace

Agent::Agent(Engine& engine, v1::Worker self, bool quiet) : engine_(engine), quiet_(quiet) {
  assignment_.set_heartbeat_ms(kFirstHeartbeatMs);
  report_.set_protocol(v1::PROTOCOL_V1);
  *report_.mutable_worker() = std::move(self);
}

template <typename Change>
void Agent::UpdateReport(Change change) {
  const std::scoped_lock lock(mutex_);
  change(*report_.mutable_attempt());
  has_news_ = true;
  news_.notify_all();
}

void Agent::Run() {
  std::unique_lock lock(mutex_);
  while (true) {
    orders_.wait(lock, [this] { return stopping_ || assignment_.has_spec(); });
    if (stopping_) return;
    const v1::AttemptSpec spec = assignment_.spec();
    report_.mutable_attempt()->set_job_id(spec.job_id());
    report_.mutable_attempt()->set_attempt(spec.attempt());
    wanted_ = has_news_ = true;
    news_.notify_all();
    {
      const std::scoped_lock attempt_lock(attempt_mutex_);
      attempt_ = engine_.NewAttempt(spec);
    }
    lock.unlock();
    RunAttempt(spec);
    lock.lock();
    // A failure stays in the report until the controller has acted on it.
    orders_.wait(lock, [this] { return !wanted_; });
    report_.clear_attempt();
    has_news_ = true;
    news_.notify_all();
  }
}

void Agent::RunAttempt(const v1::AttemptSpec& spec) {
  const std::string name =
      absl::StrCat("job ", spec.job_id(), ", attempt ", spec.attempt(), ", rank ", spec.rank());
  if (!quiet_) Log(absl::StrCat(name, ": starting"));
  const std::optional<v1::Failure> result = attempt_->Run(*this);
  // An attempt that was aborted fails too, with an error that says nothing of the cause.
  std::string outcome = result ? "stopped" : "done";
  UpdateReport([&](v1::AttemptReport& report) {
    if (!wanted_) return;
    if (result) outcome = result->message();
    v1::Failure& failure = *report.mutable_failure();
    failure.set_reason(result ? result->reason() : v1::Failure::REASON_FATAL);
    failure.set_message(result ? Printable(result->message(), kMaxErrorBytes)
                               : "the trainer stopped before the job's end");
  });
  if (!quiet_) Log(absl::StrCat(name, ": ", outcome));
  std::unique_ptr<Attempt> finished;
  {
    const std::scoped_lock lock(attempt_mutex_);
    finished = std::move(attempt_);
  }
  finished.reset();
}

void Agent::Stop() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  EndAttempt(lock, /*abort=*/wanted_);
}

void Agent::OnAssignment(v1::Assignment assignment) {
  std::unique_lock lock(mutex_);
  if (assignment.heartbeat_ms() != assignment_.heartbeat_ms()) {
    has_news_ = true;
    news_.notify_all();
  }
  assignment_ = std::move(assignment);
  orders_.notify_all();
  if (!wanted_) return;
  v1::AttemptReport& report = *report_.mutable_attempt();
  if (assignment_.spec().job_id() != report.job_id() ||
      assignment_.spec().attempt() != report.attempt()) {
    EndAttempt(lock, /*abort=*/!assignment_.ended_cleanly());
    return;
  }
  DropThrough(assignment_.acknowledged_step(), *report.mutable_steps());
  DropThrough(assignment_.acknowledged_save(), *report.mutable_saves());
}

void Agent::EndAttempt(std::unique_lock<std::mutex>& lock, bool abort) {
  wanted_ = false;
  orders_.notify_all();
  // Taken before `lock` is released, or the next attempt might be the one to be aborted.
  const std::scoped_lock attempt_lock(attempt_mutex_);
  lock.unlock();
  if (abort && attempt_ != nullptr) attempt_->Abort();
}

v1::WorkerReport Agent::Report() {
  const std::scoped_lock lock(mutex_);
  has_news_ = false;
  return report_;
}

bool Agent::AwaitNews(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  news_.wait_for(lock, stop, std::chrono::milliseconds(assignment_.heartbeat_ms()),
                 [this] { return has_news_; });
  return !stop.stop_requested();
}

void Agent::ReportListening() {
  UpdateReport([](v1::AttemptReport& report) { report.set_listening(true); });
}

void Agent::ReportReady() {
  UpdateReport([](v1::AttemptReport& report) { report.set_ready(true); });
}

void Agent::ReportStep(const v1::StepMetrics& metrics) {
  UpdateReport([&](v1::AttemptReport& report) { *report.add_steps() = metrics; });
}

void Agent::ReportSave(const v1::SaveResult& result) {
  UpdateReport([&](v1::AttemptReport& report) {
    v1::SaveResult& save = *report.add_saves() = result;
    if (result.has_error()) save.set_error(Printable(result.error(), kMaxErrorBytes));
  });
}

bool Agent::IsGranted(int step) {
  const std::scoped_lock lock(mutex_);
  return wanted_ && step <= assignment_.granted_step();
}

std::optional<StepOrder> Agent::AwaitGrant(int step) {
  std::unique_lock lock(mutex_);
  orders_.wait(lock, [&] { return !wanted_ || step <= assignment_.granted_step(); });
  if (!wanted_) return std::nullopt;
  return StepOrder{.evaluate = absl::c_linear_search(assignment_.evaluate_steps(), step),
                   .save = absl::c_linear_search(assignment_.save_steps(), step)};
}

}  // namespace lockstep
