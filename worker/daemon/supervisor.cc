#include "worker/daemon/supervisor.h"

#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/base/log.h"
#include "common/base/status_macros.h"

namespace lockstep {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(100);
constexpr absl::Duration kOpenTimeout = absl::Minutes(5);
constexpr double kMaxFrozenSecondsWhileOpening = 10;
// An engine that is aborted after this long at one operation of its own may be the reason.
constexpr double kStuckSeconds = 2;
// A job's event has the top of a stack, and the worker's log all of it.
constexpr size_t kMaxStackBytesInFailure = 600;

v1::Failure Lost(std::string_view message) {
  v1::Failure failure;
  failure.set_reason(v1::Failure::REASON_ENGINE_LOST);
  failure.set_message(Printable(message));
  return failure;
}

std::string JoinFrames(std::string_view stack, std::string_view first, std::string_view next) {
  const std::vector<std::string_view> frames = absl::StrSplit(stack, '\n', absl::SkipEmpty());
  return frames.empty() ? "" : absl::StrCat(first, absl::StrJoin(frames, next));
}

std::string ForLog(std::string_view stack) { return JoinFrames(stack, "; its stack:\n  ", "\n  "); }

}  // namespace

Supervisor::Supervisor(Standby& standby, std::string address, absl::Duration teardown_timeout)
    : standby_(standby), address_(std::move(address)), teardown_timeout_(teardown_timeout) {}

// The engine's last report needs the other members.
Supervisor::~Supervisor() { engine_ = nullptr; }

absl::StatusOr<v1::Worker> Supervisor::Open(const std::string& device) {
  ASSIGN_OR_RETURN(v1::Worker description, Replace(device, /*describe=*/true));
  device_ = description.device();
  return description;
}

absl::Status Supervisor::Renew(Listener& listener) {
  if (fit_ && engine_->AwaitEnd(absl::ZeroDuration())) OnDeath(listener);
  if (!fit_) RETURN_IF_ERROR(Replace(device_, /*describe=*/false).status());
  return standby_.Ensure();
}

absl::StatusOr<v1::Worker> Supervisor::Replace(const std::string& device, bool describe) {
  fit_ = false;
  Retire();
  // Until it is gone it holds the device's memory, and perhaps the rendezvous port.
  if (engine_ != nullptr && !engine_->AwaitEnd(teardown_timeout_)) {
    return absl::UnavailableError(absl::StrCat(
        "its last engine, pid ", engine_->pid(), ", was killed and has not gone within ",
        "--teardown-timeout, ", absl::FormatDuration(teardown_timeout_)));
  }
  answer_.reset();
  ASSIGN_OR_RETURN(engine_, EngineProcess::Start(standby_, [this](const v1::EngineReport& report) {
                     OnReport(report);
                   }));
  v1::EngineOrder order;
  order.mutable_open()->set_device(device);
  order.mutable_open()->set_address(address_);
  order.mutable_open()->set_describe(describe);
  engine_->Send(std::move(order));

  absl::Duration opening;
  std::unique_lock lock(mutex_);
  const std::optional<v1::EngineReport> answer = AwaitAnswer(lock, [&](absl::Duration passed) {
    v1::AttemptReport signs;
    engine_->Observe(signs);
    opening += passed;
    return opening >= kOpenTimeout ||
           signs.activity().frozen_seconds() >= kMaxFrozenSecondsWhileOpening;
  });
  lock.unlock();
  if (answer && answer->has_opened()) {
    fit_ = true;
    return answer->opened();
  }
  if (answer && answer->has_refusal()) {
    return absl::Status(static_cast<absl::StatusCode>(answer->refusal().code()),
                        answer->refusal().message());
  }
  if (!answer) engine_->DumpStack();
  const std::string cause =
      answer ? CauseOfDeath() : "its engine has not opened it in " + absl::FormatDuration(opening);
  return absl::UnavailableError(
      absl::StrCat("--device ", device, ": ", cause, ForLog(engine_->Stack())));
}

void Supervisor::OnReport(const v1::EngineReport& report) {
  std::unique_lock lock(mutex_);
  if (!report.has_progress()) {
    if (!answer_) answer_ = report;
    changed_.notify_all();
  } else if (Listener* const listener = listener_) {
    lock.unlock();
    listener->OnProgress(report.progress());
  }
}

void Supervisor::Begin() {
  const std::scoped_lock lock(mutex_);
  grant_.mutable_grant()->Clear();
  ending_ = Ending::kNone;
}

void Supervisor::Grant(const v1::Assignment& assignment) {
  const std::scoped_lock lock(mutex_);
  v1::Assignment& grant = *grant_.mutable_grant();
  // A granted step's orders never change.
  if (assignment.granted_step() == grant.granted_step()) return;
  grant = assignment;
  grant.clear_spec();
  if (running_) engine_->Send(grant_);
}

void Supervisor::End(bool cleanly) {
  const std::scoped_lock lock(mutex_);
  ending_ = cleanly ? Ending::kClean : Ending::kAbort;
  changed_.notify_all();
  if (!running_ || !cleanly) return;
  v1::EngineOrder order;
  order.set_stop(true);
  engine_->Send(std::move(order));
}

void Supervisor::Observe(v1::AttemptReport& report) {
  const std::scoped_lock lock(mutex_);
  if (running_) engine_->Observe(report);
}

std::optional<v1::Failure> Supervisor::Run(const v1::AttemptSpec& spec, Listener& listener) {
  if (const absl::Status status = Renew(listener); !fit_) return Lost(status.message());
  std::unique_lock lock(mutex_);
  if (ending_ != Ending::kNone) return std::nullopt;
  v1::EngineOrder start;
  *start.mutable_start() = spec;
  engine_->Send(std::move(start));
  engine_->Send(grant_);
  listener_ = &listener;
  running_ = true;
  absl::Duration leaving;
  const std::optional<v1::EngineReport> outcome = AwaitAnswer(lock, [&](absl::Duration passed) {
    if (ending_ == Ending::kClean) leaving += passed;
    return ending_ == Ending::kAbort || leaving >= teardown_timeout_;
  });
  running_ = false;
  const bool late = ending_ == Ending::kClean;
  lock.unlock();

  fit_ = outcome && outcome->finished();
  if (fit_) return std::nullopt;
  if (!outcome) {
    OnGivenUp(late, listener);
    return Lost("its engine was killed");
  }
  if (!outcome->has_failure()) return OnDeath(listener);
  if (outcome->failure().reason() == v1::Failure::REASON_ENGINE_LOST) {
    listener.Say(outcome->failure().message(), /*is_error=*/true);
  }
  return outcome->failure();
}

std::optional<v1::EngineReport> Supervisor::AwaitAnswer(
    std::unique_lock<std::mutex>& lock, absl::FunctionRef<bool(absl::Duration)> give_up) {
  for (absl::Duration passed; !answer_ && !give_up(passed);) {
    // A process that the engine has forked could keep its socket open.
    if (engine_->AwaitEnd(absl::ZeroDuration())) engine_->HangUp();
    const std::cv_status woken = changed_.wait_for(lock, absl::ToChronoMilliseconds(kTick));
    passed = woken == std::cv_status::timeout ? kTick : absl::ZeroDuration();
    engine_->Tick(passed);
  }
  return std::exchange(answer_, std::nullopt);
}

std::string Supervisor::CauseOfDeath() {
  return "its engine " + engine_->AwaitEnd(teardown_timeout_).value_or("has hung up");
}

v1::Failure Supervisor::OnDeath(Listener& listener) {
  fit_ = false;
  const std::string cause = CauseOfDeath();
  const std::string stack = engine_->Stack();
  listener.Say(cause + ForLog(stack), /*is_error=*/true);
  return Lost(cause + Printable(JoinFrames(stack, " in ", " < "), kMaxStackBytesInFailure));
}

void Supervisor::OnGivenUp(bool late, Listener& listener) {
  v1::AttemptReport signs;
  engine_->Observe(signs);
  const v1::Activity& activity = signs.activity();
  const bool frozen = activity.frozen_seconds() > 0;
  std::string state;
  if (late) {
    state = absl::StrCat("has not left the attempt within --teardown-timeout, ",
                         absl::FormatDuration(teardown_timeout_));
  } else if (frozen) {
    state = "is frozen";
  } else if (signs.driver_blocked()) {
    state = "is blocked in the device's driver";
  } else if (!activity.waiting() && activity.seconds() >= kStuckSeconds) {
    state = absl::StrCat("is still in ", activity.operation());
  } else {
    return;
  }
  engine_->DumpStack();
  listener.Say(absl::StrCat("killing its engine, which ", state, ForLog(engine_->Stack())),
               /*is_error=*/late || frozen);
}

void Supervisor::Retire() {
  if (engine_ != nullptr && !fit_) engine_->Kill();
  const std::scoped_lock lock(mutex_);
  listener_ = nullptr;
}

}  // namespace lockstep
