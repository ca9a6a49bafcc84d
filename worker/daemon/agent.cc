#include "worker/daemon/agent.h"

#include <algorithm>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "common/base/log.h"
#include "worker/daemon/pacing.h"

namespace lockstep {
namespace {

constexpr size_t kMaxErrorBytes = 4000;
constexpr int kFirstHeartbeatMs = 1000;
// Enough for a controller to restart. Without one, nothing can be saved.
constexpr std::chrono::seconds kAnswerTimeout{5};

template <typename Message>
void DropThrough(int step, google::protobuf::RepeatedPtrField<Message>& messages) {
  const auto kept =
      absl::c_find_if(messages, [step](const Message& message) { return message.step() > step; });
  messages.erase(messages.begin(), kept);
}

v1::Failure FailureOf(v1::Failure::Reason reason, std::string_view message) {
  v1::Failure failure;
  failure.set_reason(reason);
  failure.set_message(Printable(message, kMaxErrorBytes));
  return failure;
}

}  // namespace

Agent::Agent(Engine& engine, v1::Worker self, const AgentOptions& options)
    : engine_(engine), options_(options) {
  assignment_.set_heartbeat_ms(kFirstHeartbeatMs);
  report_.set_protocol(v1::PROTOCOL_V1);
  *report_.mutable_worker() = std::move(self);
}

template <typename Change>
void Agent::UpdateReport(Change change) {
  const std::scoped_lock lock(mutex_);
  change(*report_.mutable_attempt());
  Announce();
}

void Agent::Announce(Clock::duration delay) {
  news_due_ = std::min(news_due_, Clock::now() + delay);
  news_.notify_all();
}

absl::Status Agent::Run() {
  std::unique_lock lock(mutex_);
  for (std::pair<std::string, int> previous;;) {
    orders_.wait(lock, [this] { return stopping_ || assignment_.has_spec(); });
    if (stopping_) return absl::OkStatus();
    const v1::AttemptSpec spec = assignment_.spec();
    report_.mutable_attempt()->set_job_id(spec.job_id());
    report_.mutable_attempt()->set_attempt(spec.attempt());
    const v1::ParallelismSpec& layout = spec.job().parallelism();
    ranks_ = std::max(1, layout.tp() * layout.dp() * layout.pp());
    rank_ = spec.rank();
    step_ = 0;
    wanted_ = true;
    // Its peers are further on, and its files have been named, so no attempt is run twice.
    const std::pair current(spec.job_id(), spec.attempt());
    if (std::exchange(previous, current) != current) attempt_ = engine_.NewAttempt(spec);
    Attempt* const attempt = attempt_.get();
    Acknowledge();
    UpdateDraining();
    Announce();
    lock.unlock();
    if (absl::Status status = RunAttempt(attempt, spec.job()); !status.ok()) return status;
    lock.lock();
    attempt_.reset();
    teardown_deadline_ = kNever;
    // A failure stays in the report until the controller has acted on it.
    orders_.wait(lock, [this] { return !wanted_; });
    report_.clear_attempt();
    UpdateDraining();
    Announce();
  }
}

absl::Status Agent::RunAttempt(Attempt* attempt, const v1::JobSpec& job) {
  Say("starting");
  std::optional<v1::Failure> result;
  if (attempt == nullptr) {
    result = FailureOf(v1::Failure::REASON_COMMUNICATION, "the worker had left this attempt");
  } else if (const absl::Status allowed = CheckJobPaths(job, options_.paths); !allowed.ok()) {
    result = FailureOf(v1::Failure::REASON_FATAL, allowed.message());
  } else {
    result = attempt->Run(*this);
  }
  // Whatever a broken device made of the attempt is no fault of the job, and is not reported.
  if (absl::Status status = engine_.Reset(); !status.ok()) return status;
  // An attempt that was aborted fails too, with an error that says nothing of the cause.
  std::string outcome = result ? "stopped" : "done";
  UpdateReport([&](v1::AttemptReport& report) {
    if (!wanted_) return;
    *report.mutable_failure() =
        result ? FailureOf(result->reason(), result->message())
               : FailureOf(v1::Failure::REASON_FATAL, "the trainer stopped before the job's end");
    outcome = report.failure().message();
  });
  Say(outcome);
  return absl::OkStatus();
}

void Agent::Stop() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  EndAttempt(lock, /*abort=*/wanted_);
}

void Agent::Drain() {
  Say("draining");
  const std::scoped_lock lock(mutex_);
  if (report_.draining()) return;
  report_.set_draining(true);
  // The kernel needs some of the time, to take back the memory.
  const absl::Duration margin = std::min(options_.grace_period / 10, absl::Seconds(1));
  grace_deadline_ = Clock::now() + absl::ToChronoMilliseconds(options_.grace_period - margin);
  UpdateDraining();
  Announce();
}

void Agent::UpdateDraining() {
  if (!report_.draining()) return;
  if (!report_.has_attempt() && (assignment_.dismissed() || !connected_)) {
    stopping_ = true;
    orders_.notify_all();
  }
  answer_deadline_ = connected_ && report_.has_attempt()
                         ? kNever
                         : std::min(answer_deadline_, Clock::now() + kAnswerTimeout);
  deadlines_.notify_all();
}

bool Agent::leaving() {
  const std::scoped_lock lock(mutex_);
  return stopping_ || report_.draining();
}

std::optional<std::string> Agent::AwaitOverdue(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  const auto earliest = [this] {
    return std::min({teardown_deadline_, grace_deadline_, answer_deadline_});
  };
  while (!stop.stop_requested()) {
    const Clock::time_point now = Clock::now();
    if (now >= teardown_deadline_) {
      return absl::StrCat("the attempt has not stopped within --teardown-timeout, ",
                          absl::FormatDuration(options_.teardown_timeout));
    }
    if (now >= grace_deadline_) {
      return absl::StrCat("the job has not moved on within --grace-period, ",
                          absl::FormatDuration(options_.grace_period));
    }
    if (now >= answer_deadline_) return "the controller does not answer";
    const Clock::time_point until = std::min(earliest(), now + std::chrono::hours(1));
    deadlines_.wait_until(lock, stop, until, [&] { return earliest() < until; });
  }
  return std::nullopt;
}

void Agent::OnAssignment(v1::Assignment assignment) {
  std::unique_lock lock(mutex_);
  if (assignment.heartbeat_ms() != assignment_.heartbeat_ms()) Announce();
  assignment_ = std::move(assignment);
  connected_ = true;
  orders_.notify_all();
  UpdateDraining();
  if (!wanted_) return;
  if (assignment_.spec().job_id() == report_.attempt().job_id() &&
      assignment_.spec().attempt() == report_.attempt().attempt()) {
    Acknowledge();
  } else {
    EndAttempt(lock, /*abort=*/!assignment_.ended_cleanly());
  }
}

void Agent::OnDisconnected() {
  const std::scoped_lock lock(mutex_);
  connected_ = false;
  UpdateDraining();
}

void Agent::Acknowledge() {
  v1::AttemptReport& report = *report_.mutable_attempt();
  DropThrough(assignment_.acknowledged_step(), *report.mutable_steps());
  DropThrough(assignment_.acknowledged_save(), *report.mutable_saves());
  v1::Heard& heard = *report.mutable_heard();
  heard.set_granted_step(assignment_.granted_step());
  *heard.mutable_save_steps() = assignment_.save_steps();
  heard.set_acknowledged_step(assignment_.acknowledged_step());
  heard.set_acknowledged_save(assignment_.acknowledged_save());
}

void Agent::EndAttempt(std::unique_lock<std::mutex>& lock, bool abort) {
  wanted_ = false;
  orders_.notify_all();
  const std::shared_ptr<Attempt> attempt = attempt_;
  if (attempt != nullptr) {
    teardown_deadline_ = std::min(
        teardown_deadline_, Clock::now() + absl::ToChronoMilliseconds(options_.teardown_timeout));
    deadlines_.notify_all();
  }
  lock.unlock();
  if (abort && attempt != nullptr) attempt->Abort();
}

v1::WorkerReport Agent::Report() {
  std::unique_lock lock(mutex_);
  news_due_ = kNever;
  v1::WorkerReport report = report_;
  const std::shared_ptr<Attempt> attempt = attempt_;
  lock.unlock();
  if (attempt == nullptr) return report;
  if (std::optional<v1::Activity> activity = attempt->CurrentActivity()) {
    *report.mutable_attempt()->mutable_activity() = *std::move(activity);
  }
  return report;
}

bool Agent::AwaitNews(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  Clock::time_point due = Clock::now() + std::chrono::milliseconds(assignment_.heartbeat_ms());
  do {
    due = std::min(due, news_due_);
  } while (news_.wait_until(lock, stop, due, [&] { return news_due_ < due; }));
  return !stop.stop_requested();
}

void Agent::Say(std::string_view message, bool is_error) {
  if (options_.quiet && !is_error) return;
  std::unique_lock lock(mutex_);
  const std::string where =
      report_.has_attempt()
          ? absl::StrCat("job ", report_.attempt().job_id(), ", attempt ",
                         report_.attempt().attempt(), ", rank ", rank_, ", step ", step_, ": ")
          : "";
  lock.unlock();
  Log(absl::StrCat(where, message));
}

void Agent::ReportListening() {
  UpdateReport([](v1::AttemptReport& report) { report.set_listening(true); });
}

void Agent::ReportReady() {
  UpdateReport([](v1::AttemptReport& report) { report.set_ready(true); });
}

void Agent::ReportStep(const v1::StepMetrics& metrics) {
  const std::scoped_lock lock(mutex_);
  *report_.mutable_attempt()->add_steps() = metrics;
  Announce(ReportDelay(rank_, ranks_, Clock::now() - step_start_));
}

void Agent::ReportSave(const v1::SaveResult& result) {
  UpdateReport([&](v1::AttemptReport& report) {
    v1::SaveResult& save = *report.add_saves() = result;
    if (result.has_error()) save.set_error(Printable(result.error(), kMaxErrorBytes));
  });
  if (result.has_error()) {
    Say(absl::StrCat("the save of step ", result.step(), " failed: ", result.error()));
  }
}

bool Agent::IsGranted(int step) {
  const std::scoped_lock lock(mutex_);
  return wanted_ && step <= assignment_.granted_step();
}

std::optional<StepOrder> Agent::AwaitGrant(int step) {
  std::unique_lock lock(mutex_);
  orders_.wait(lock, [&] { return !wanted_ || step <= assignment_.granted_step(); });
  if (!wanted_) return std::nullopt;
  step_ = step;
  step_start_ = Clock::now();
  return StepOrder{.evaluate = absl::c_linear_search(assignment_.evaluate_steps(), step),
                   .save = absl::c_linear_search(assignment_.save_steps(), step)};
}

}  // namespace lockstep
