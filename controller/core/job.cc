#include "controller/core/job.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/job/job.h"

namespace lockstep {
namespace {

using JobEvent = v1::JobEvent;

// A slow step is not a stuck one.
constexpr double kStepsUntilStuck = 3;

void SetTime(absl::Time time, google::protobuf::Timestamp& stamp) {
  stamp.set_seconds(absl::ToUnixSeconds(time));
  stamp.set_nanos(static_cast<int>(absl::ToUnixMillis(time) % 1000 * 1'000'000));
}

}  // namespace

Job::Job(event::Submit submission, const ControllerOptions& options, Turn& turn)
    : options_(options) {
  record_.set_id(std::move(submission.job_id));
  record_.set_request_id(std::move(submission.request_id));
  *record_.mutable_spec() = std::move(submission.spec);
  record_.set_name(spec().name());
  record_.set_total_steps(spec().training().steps());
  record_.set_step(0);
  record_.set_restarts(0);
  SetTime(turn.now, *record_.mutable_create_time());
  AddEvent(JobEvent::KIND_SUBMITTED, "submitted", turn);
  Prepare(turn);
  Advance(turn);
}

absl::Status Job::OnCommand(event::Command::Verb verb, Turn& turn) {
  const bool cancels = verb == event::Command::kCancel || verb == event::Command::kForceCancel;
  if (cancels && record_.state() == v1::Job::CANCELLED) return absl::OkStatus();
  if (ended()) {
    return absl::FailedPreconditionError(absl::StrCat("job ", record_.id(), " has ended: it is ",
                                                      v1::Job::State_Name(record_.state())));
  }
  if (cancelling_ && !cancels) {
    return absl::FailedPreconditionError(absl::StrCat("job ", record_.id(), " is being cancelled"));
  }
  absl::Status status;
  if (cancels) {
    Cancel(verb == event::Command::kForceCancel, turn);
  } else if (verb == event::Command::kSave) {
    status = Save();
  } else if (verb == event::Command::kPause) {
    if (attempt_ && !record_.pause_requested()) attempt_->hold = AgreeOnSave(*attempt_);
    record_.set_pause_requested(true);
  } else if (record_.pause_requested()) {
    record_.set_pause_requested(false);
    if (attempt_) attempt_->hold.reset();
    AddEvent(JobEvent::KIND_RESUMED, absl::StrCat("resumed at step ", record_.step()), turn);
  }
  Advance(turn);
  return status;
}

void Job::Cancel(bool force, Turn& turn) {
  if (force || !(finishing_ || (attempt_ && attempt_->progress.ready()))) {
    End(v1::Job::CANCELLED, "", turn);
  } else if (attempt_ && !cancelling_) {
    attempt_->hold = AgreeOnSave(*attempt_);
    attempt_->last_progress = turn.now;
  }
  cancelling_ = true;
}

absl::Status Job::Save() {
  const auto refuse = [&](std::string_view why) {
    return absl::FailedPreconditionError(absl::StrCat("job ", record_.id(), " cannot save: ", why));
  };
  if (!saves()) return refuse("it has no checkpoint.directory");
  if (record_.state() == v1::Job::PAUSED) {
    if (saved_step_ == record_.step()) return absl::OkStatus();
    return refuse("it is paused, and its last save failed; resume it first");
  }
  if (record_.state() != v1::Job::RUNNING) return refuse("it is not running yet");
  // A job that is about to pause saves there anyway.
  if (attempt_ && !attempt_->hold) AgreeOnSave(*attempt_);
  return absl::OkStatus();
}

// The earliest step at which all ranks can stop with everything saved. Orders the save if need be.
int Job::AgreeOnSave(Attempt& attempt) {
  Progress& progress = attempt.progress;
  const int granted = progress.granted();
  const bool covered = !saves() || granted == saved_step_ || progress.WillSave(granted) ||
                       committing_.contains(granted);
  return covered && !progress.WillSave(granted + 1) ? granted : progress.SaveAtNextGrant();
}

void Job::Prepare(Turn& turn) {
  start_.reset();
  if (saves() || !spec().checkpoint().resume_from().empty()) {
    turn.effects.storage.push_back({record_.id(), spec(), task::Prepare{damaged_}});
  } else {
    start_.emplace();
    record_.set_step(0);
  }
}

void Job::OnPrepared(event::Prepared prepared, Turn& turn) {
  if (ended()) return;
  AddFindings(prepared.checkpoints, prepared.warnings, turn);
  if (!prepared.start.ok()) {
    std::string error(prepared.start.status().message());
    if (absl::IsDataLoss(prepared.start.status())) {
      for (const std::string& report : damage_reports_) absl::StrAppend(&error, "; ", report);
    }
    End(v1::Job::FAILED, error, turn);
    return;
  }
  const StartPoint& start = start_.emplace(*std::move(prepared.start));
  saved_step_ =
      start.from_other_run && spec().checkpoint().weights_only() ? 0 : start.checkpoint_step;
  if (saved_step_ >= record_.total_steps() && start.from_other_run) {
    End(v1::Job::FAILED,
        absl::StrCat("training.steps: ", record_.total_steps(), " leaves nothing to train, since ",
                     start.checkpoint, " is at step ", saved_step_,
                     "; raise it, or set checkpoint.weights_only"),
        turn);
    return;
  }
  record_.set_step(saved_step_);
  finishing_ = saved_step_ >= record_.total_steps();
  Advance(turn);
}

void Job::OnCommitted(event::Committed committed, Turn& turn) {
  committing_.erase(committed.step);
  if (committed.folder.ok()) {
    saved_step_ = committed.step;
    damaged_.own.erase(committed.step);
    restarts_since_save_ = 0;
    record_.clear_warning();
    AddEvent(JobEvent::KIND_CHECKPOINT_SAVED, absl::StrCat("saved ", *committed.folder), turn);
  } else {
    record_.set_warning(absl::StrCat("the save of step ", committed.step,
                                     " failed: ", committed.folder.status().message()));
    AddEvent(JobEvent::KIND_WARNING, record_.warning(), turn);
  }
  AddFindings(committed.checkpoints, committed.warnings, turn);
  Advance(turn);
}

bool Job::WantsWorkers() const {
  return !ended() && start_ && !attempt_ && !record_.pause_requested() && !finishing_;
}

void Job::WaitFor(std::string_view reason, Turn& turn) {
  if (waiting_for_ == reason) return;
  waiting_for_ = reason;
  Advance(turn);
}

void Job::Start(std::span<const Seat> seats, int port, Turn& turn) {
  const Mesh mesh = JobMesh(spec());
  record_.set_attempt(record_.attempt() + 1);
  record_.clear_ranks();
  for (int rank = 0; rank < mesh.size(); ++rank) {
    const Coordinate at = mesh.CoordinateOf(rank);
    v1::Rank& row = *record_.add_ranks();
    row.set_rank(rank);
    row.set_tp(at.tp);
    row.set_dp(at.dp);
    row.set_pp(at.pp);
    row.set_worker(seats[rank].worker->name());
    row.set_host(seats[rank].worker->host());
    row.set_device(seats[rank].worker->device());
    row.set_threads(seats[rank].threads);
    row.set_step(saved_step_);
  }
  const std::string& host = seats[0].worker->address();
  attempt_.emplace(
      Attempt{.progress = Progress(spec(), mesh.size(), saved_step_), .host = host, .port = port});
  ++assignment_version_;
  waiting_for_.clear();
  std::string message = absl::StrCat("attempt ", record_.attempt(), " starts on ", mesh.size(),
                                     mesh.size() == 1 ? " worker" : " workers", " (rendezvous ",
                                     host, ":", port, ")");
  if (start_ && !start_->checkpoint.empty()) {
    absl::StrAppend(&message, " from ", start_->checkpoint);
  }
  AddEvent(JobEvent::KIND_STARTED, message, turn);
  Advance(turn);
}

v1::Assignment Job::AssignmentFor(int rank) const {
  v1::Assignment assignment;
  if (!attempt_ || !start_) {
    assignment.set_ended_cleanly(ended_cleanly_);
    return assignment;
  }
  // Until rank 0 holds the port, the others might connect to a stranger there.
  if (rank > 0 && !attempt_->progress.listening()) return assignment;
  v1::AttemptSpec& part = *assignment.mutable_spec();
  part.set_job_id(record_.id());
  part.set_attempt(record_.attempt());
  part.set_rank(rank);
  *part.mutable_job() = spec();
  part.set_rendezvous_host(attempt_->host);
  part.set_rendezvous_port(attempt_->port);
  part.set_threads(record_.ranks(rank).threads());
  part.set_checkpoint(start_->checkpoint);
  part.set_weights_only(start_->from_other_run && spec().checkpoint().weights_only());
  part.set_directory_token(start_->directory_token);
  attempt_->progress.Fill(assignment);
  return assignment;
}

void Job::OnReport(int rank, const v1::AttemptReport& report, Turn& turn) {
  if (!attempt_ || report.job_id() != record_.id() || report.attempt() != record_.attempt()) return;
  Progress& progress = attempt_->progress;
  const bool was_listening = progress.listening();
  if (progress.Absorb(rank, report)) {
    attempt_->last_progress = turn.now;
    record_.mutable_ranks(rank)->set_step(progress.StepOf(rank));
    if (progress.listening() && !was_listening) {
      taken_ports_.clear();
      ++assignment_version_;
    }
    Advance(turn);
  }
  if (attempt_ && report.has_failure()) OnFailure(*attempt_, rank, report.failure(), turn);
}

void Job::OnFailure(Attempt& attempt, int rank, const v1::Failure& failure, Turn& turn) {
  const std::string cause = absl::StrCat(NameRank(rank), ": ", failure.message());
  if (attempt.failed_ranks.empty()) {
    attempt.first_failure = cause;
    attempt.failure_time = turn.now;
  }
  attempt.failed_ranks.insert(rank);
  if (failure.reason() == v1::Failure::REASON_COMMUNICATION || !fatal_error_.empty()) {
    // With no rank left to name another cause, there is nothing to wait for.
    if (std::ssize(attempt.failed_ranks) == record_.ranks_size()) {
      Restart(std::string(attempt.first_failure), turn);
    }
  } else if (failure.reason() == v1::Failure::REASON_ADDRESS_IN_USE) {
    RetryPort(attempt.port, cause, turn);
  } else if (failure.reason() == v1::Failure::REASON_CHECKPOINT_DAMAGED && start_ &&
             !start_->checkpoint.empty()) {
    (start_->from_other_run ? damaged_.other_run : damaged_.own).insert(start_->checkpoint_step);
    damage_reports_.push_back(failure.message());
    AddEvent(JobEvent::KIND_WARNING, absl::StrCat(start_->checkpoint, " is damaged: ", cause),
             turn);
    DropAttempt(/*cleanly=*/false);
    Prepare(turn);
    Advance(turn);
  } else {
    // The other ranks may be about to report steps and saves that this one has finished.
    fatal_error_ = cause;
    attempt.fatal_step = attempt.progress.StepOf(rank);
    Advance(turn);
  }
}

void Job::RetryPort(int port, const std::string& cause, Turn& turn) {
  taken_ports_.insert(port);
  AddEvent(JobEvent::KIND_ADDRESS_IN_USE,
           absl::StrCat("rendezvous port ", port, " is in use: ", cause), turn);
  const size_t ports = options_.last_port - options_.first_port + 1;
  if (taken_ports_.size() >= std::min(ports, kMaxPortTries)) {
    End(v1::Job::FAILED,
        absl::StrCat("every rendezvous port tried is in use (", absl::StrJoin(taken_ports_, ", "),
                     "); free one or change the controller's --rendezvous-ports"),
        turn);
    return;
  }
  DropAttempt(/*cleanly=*/false);
  Advance(turn);
}

void Job::OnWorkerLost(int rank, std::string_view how, Turn& turn) {
  if (attempt_) Restart(absl::StrCat(NameRank(rank), " ", how), turn);
}

void Job::OnTick(Turn& turn) {
  if (!attempt_) return;
  const absl::Duration patience = std::max(
      options_.stop_timeout, absl::Seconds(kStepsUntilStuck * attempt_->progress.StepSeconds()));
  if (!attempt_->failed_ranks.empty() && turn.now - attempt_->failure_time >= kFailureGrace) {
    Restart(std::string(attempt_->first_failure), turn);
  } else if (cancelling_ && turn.now - attempt_->last_progress >= patience) {
    End(v1::Job::CANCELLED,
        absl::StrCat("stopped without a save, after ", absl::FormatDuration(patience),
                     " without progress"),
        turn);
  }
}

void Job::Restart(const std::string& cause, Turn& turn) {
  if (!fatal_error_.empty()) {
    finishing_ = true;
    DropAttempt(/*cleanly=*/false);
    Advance(turn);
    return;
  }
  if (cancelling_) {
    End(v1::Job::CANCELLED, absl::StrCat("stopped without a save: ", cause), turn);
    return;
  }
  if (restarts_since_save_ >= options_.max_restarts) {
    End(v1::Job::FAILED,
        absl::StrCat(cause, "; giving up after ", restarts_since_save_,
                     " restarts without a new checkpoint"),
        turn);
    return;
  }
  ++restarts_since_save_;
  record_.set_restarts(record_.restarts() + 1);
  AddEvent(
      JobEvent::KIND_RESTARTED,
      absl::StrCat("restart ", record_.restarts(), " after step ", record_.step(), ": ", cause),
      turn);
  DropAttempt(/*cleanly=*/false);
  Prepare(turn);
  Advance(turn);
}

void Job::DropAttempt(bool cleanly) {
  if (!attempt_) return;
  attempt_.reset();
  ended_cleanly_ = cleanly;
  ++assignment_version_;
}

void Job::Advance(Turn& turn) {
  if (attempt_) AdvanceAttempt(*attempt_, turn);
  if (!ended() && finishing_ && committing_.empty()) Finish(turn);
  UpdateState(turn);
}

void Job::AdvanceAttempt(Attempt& attempt, Turn& turn) {
  Progress& progress = attempt.progress;
  const std::pair before(progress.step(), progress.granted());
  for (v1::StepMetrics& metrics : progress.TakeSteps()) RecordStep(std::move(metrics));
  for (std::vector<v1::SaveResult>& results : progress.TakeSaves()) {
    const int step = results.front().step();
    committing_.insert(step);
    turn.effects.storage.push_back(
        {record_.id(), spec(),
         task::Commit{std::move(results), damaged_.own, progress.WasSkipped(step)}});
  }
  const int limit = attempt.hold.value_or(record_.total_steps());
  progress.Grant(limit);
  if (before != std::pair(progress.step(), progress.granted())) ++assignment_version_;
  const bool failing = !fatal_error_.empty();
  if (failing ? progress.HasFinished(attempt.fatal_step)
              : progress.RestsAt(cancelling_ ? limit : record_.total_steps())) {
    finishing_ = true;
    DropAttempt(/*cleanly=*/!failing);
  }
}

void Job::RecordStep(v1::StepMetrics metrics) {
  record_.set_step(metrics.step());
  record_.set_loss(metrics.loss());
  record_.set_tokens_per_second(metrics.tokens_per_second());
  if (metrics.has_validation_loss()) record_.set_validation_loss(metrics.validation_loss());
  if (!metrics_.empty() && metrics.step() <= metrics_.back().step()) return;
  metrics_.push_back(std::move(metrics));
  if (metrics_.size() > kMaxMetricsPerJob) metrics_.pop_front();
}

void Job::ForgetOldMetrics() {
  if (metrics_.size() > 1) metrics_ = std::deque{metrics_.back()};
}

void Job::Finish(Turn& turn) {
  const std::string error = saves() && saved_step_ < record_.step() ? record_.warning() : "";
  if (!fatal_error_.empty()) {
    End(v1::Job::FAILED, fatal_error_ + AdviceOnDivergence(), turn);
  } else if (record_.step() < record_.total_steps()) {
    End(v1::Job::CANCELLED, error, turn);
  } else {
    End(error.empty() ? v1::Job::SUCCEEDED : v1::Job::FAILED, error, turn);
  }
}

// Submitting the job again would continue from the newest checkpoint, which has diverged too.
std::string Job::AdviceOnDivergence() const {
  if (metrics_.empty() || std::isfinite(metrics_.back().grad_norm()) ||
      record_.checkpoints_size() < 2) {
    return "";
  }
  return absl::StrCat("; to go back to an earlier checkpoint, such as ",
                      record_.checkpoints(0).path(),
                      ", name it in checkpoint.resume_from and use a new checkpoint.directory");
}

void Job::End(v1::Job::State state, const std::string& error, Turn& turn) {
  DropAttempt(/*cleanly=*/false);
  record_.set_state(state);
  record_.set_error(error);
  SetTime(turn.now, *record_.mutable_end_time());
  std::string message = absl::StrCat(v1::Job::State_Name(state), " at step ", record_.step());
  if (!error.empty()) absl::StrAppend(&message, ": ", error);
  if (state == v1::Job::SUCCEEDED && record_.attempt() == 0) {
    absl::StrAppend(&message, ": its checkpoint left nothing to train");
  }
  AddEvent(JobEvent::KIND_ENDED, message, turn);
  if (saves()) turn.effects.storage.push_back({record_.id(), spec(), task::Release{}});
  UpdateState(turn);
}

void Job::UpdateState(Turn& turn) {
  turn.effects.changed_jobs.insert(record_.id());
  record_.clear_detail();
  record_.clear_saving_steps();
  if (ended()) return;
  record_.mutable_saving_steps()->Add(committing_.begin(), committing_.end());
  if (attempt_) {
    for (const int step : attempt_->progress.SaveSteps()) record_.add_saving_steps(step);
  }

  const bool at_rest = !attempt_ || (attempt_->hold && attempt_->progress.RestsAt(*attempt_->hold));
  if (record_.pause_requested() && !cancelling_ && !finishing_ && at_rest && committing_.empty()) {
    if (record_.state() != v1::Job::PAUSED) {
      AddEvent(JobEvent::KIND_PAUSED, absl::StrCat("paused at step ", record_.step()), turn);
    }
    record_.set_state(v1::Job::PAUSED);
    return;
  }
  if (finishing_ || (attempt_ && attempt_->progress.ready())) {
    record_.set_state(v1::Job::RUNNING);
  } else {
    record_.set_state(record_.restarts() > 0 ? v1::Job::RECOVERING : v1::Job::PENDING);
  }
  record_.set_detail(Detail());
}

std::string Job::Detail() const {
  if (finishing_) return "committing the last checkpoint";
  if (!start_) return "looking for a checkpoint";
  if (!attempt_) return waiting_for_;
  if (!attempt_->progress.ready()) return "the workers are connecting and loading";
  if (!attempt_->hold) return "";
  return absl::StrCat(cancelling_ ? "stopping" : "pausing", " at step ", *attempt_->hold);
}

void Job::AddEvent(JobEvent::Kind kind, const std::string& message, Turn& turn) {
  auto& events = *record_.mutable_events();
  const int sequence = events.empty() ? 1 : events.rbegin()->sequence() + 1;
  if (static_cast<size_t>(events.size()) >= kMaxEventsPerJob) {
    // Routine saves go first, so that a long job still shows why it restarted.
    const auto routine =
        std::ranges::find(events, JobEvent::KIND_CHECKPOINT_SAVED, &JobEvent::kind);
    events.erase(routine == events.end() ? events.begin() : routine);
  }
  JobEvent& event = *events.Add();
  event.set_sequence(sequence);
  SetTime(turn.now, *event.mutable_time());
  event.set_kind(kind);
  event.set_message(message);
  turn.effects.log.push_back(absl::StrCat("job ", record_.id(), ": ", message));
}

void Job::AddFindings(const std::vector<v1::Checkpoint>& checkpoints,
                      const std::vector<std::string>& warnings, Turn& turn) {
  const auto newest =
      std::span(checkpoints).last(std::min(checkpoints.size(), kMaxListedCheckpoints));
  record_.mutable_checkpoints()->Assign(newest.begin(), newest.end());
  for (const std::string& warning : warnings) {
    // Each restart looks again, and finds the same damage.
    if (std::ranges::count(record_.events(), warning, &JobEvent::message) > 0) continue;
    AddEvent(JobEvent::KIND_WARNING, warning, turn);
  }
}

std::string Job::NameRank(int rank) const {
  const v1::Rank& row = record_.ranks(rank);
  return absl::StrCat("rank ", rank, " (worker ", row.worker(), " on ", row.host(), ")");
}

}  // namespace lockstep
