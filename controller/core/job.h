// The life of one job: its attempts, checkpoints, pauses and end. It knows its workers only as
// ranks; controller.h finds them.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "controller/core/events.h"
#include "controller/core/options.h"
#include "controller/core/progress.h"

namespace lockstep {

// One application of an event: when it happens, and where its effects go.
struct Turn {
  absl::Time now;
  Effects effects;
};

class Job {
 public:
  struct Seat {
    const v1::Worker* worker = nullptr;
    int threads = 1;
  };

  // `options` must outlive this.
  Job(event::Submit submission, const ControllerOptions& options, Turn& turn);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  absl::Status OnCommand(event::Command::Verb verb, Turn& turn);
  void OnPrepared(event::Prepared prepared, Turn& turn);
  void OnCommitted(event::Committed committed, Turn& turn);
  void OnReport(int rank, const v1::AttemptReport& report, Turn& turn);
  void OnWorkerLost(int rank, std::string_view how, Turn& turn);
  void OnTick(Turn& turn);

  // While this holds, the controller calls Start, or WaitFor with the reason why it cannot.
  bool WantsWorkers() const;
  void Start(std::span<const Seat> seats, int port, Turn& turn);
  void WaitFor(std::string_view reason, Turn& turn);
  // Ports that were in use since the last rendezvous that worked.
  const std::set<int>& taken_ports() const { return taken_ports_; }

  bool has_attempt() const { return attempt_.has_value(); }
  // What the last attempt's `rank` is to do now.
  v1::Assignment AssignmentFor(int rank) const;
  // Grows whenever assignments change.
  int64_t assignment_version() const { return assignment_version_; }

  // Everything but `metrics`.
  const v1::Job& record() const { return record_; }
  bool ended() const { return record_.has_end_time(); }
  // Each step once, in order, even if a restart has run it again.
  const std::deque<v1::StepMetrics>& metrics() const { return metrics_; }
  void ForgetOldMetrics();

 private:
  struct Attempt {
    Progress progress;
    std::string host;
    int port = 0;
    // The step at which a pause or cancel takes effect.
    std::optional<int> hold;
    absl::Time last_progress;
    // Once ranks have failed: which, when the first did, and its message.
    std::set<int> failed_ranks;
    absl::Time failure_time;
    std::string first_failure;
    int fatal_step = 0;  // How far the rank with the fatal error had come.
  };

  void Cancel(bool force, Turn& turn);
  absl::Status Save();
  int AgreeOnSave(Attempt& attempt);
  void OnFailure(Attempt& attempt, int rank, const v1::Failure& failure, Turn& turn);
  void RetryPort(int port, const std::string& cause, Turn& turn);
  void Restart(const std::string& cause, Turn& turn);
  void Prepare(Turn& turn);
  void DropAttempt(bool cleanly);

  // Acts on whatever has become possible, and brings the record up to date.
  void Advance(Turn& turn);
  void AdvanceAttempt(Attempt& attempt, Turn& turn);
  void RecordStep(v1::StepMetrics metrics);
  void Finish(Turn& turn);
  void End(v1::Job::State state, const std::string& error, Turn& turn);
  void UpdateState(Turn& turn);
  std::string Detail() const;
  std::string AdviceOnDivergence() const;

  void AddEvent(v1::JobEvent::Kind kind, const std::string& message, Turn& turn);
  void AddFindings(const std::vector<v1::Checkpoint>& checkpoints,
                   const std::vector<std::string>& warnings, Turn& turn);
  std::string NameRank(int rank) const;
  const v1::JobSpec& spec() const { return record_.spec(); }
  bool saves() const { return !spec().checkpoint().directory().empty(); }

  const ControllerOptions& options_;
  v1::Job record_;
  std::deque<v1::StepMetrics> metrics_;

  std::optional<StartPoint> start_;  // None while it is being looked up.
  DamagedSteps damaged_;
  std::vector<std::string> damage_reports_;  // What ranks said of those.
  std::set<int> committing_;
  int saved_step_ = 0;  // The job could start again from here without losing anything.

  std::optional<Attempt> attempt_;
  int64_t assignment_version_ = 0;
  bool ended_cleanly_ = false;
  std::set<int> taken_ports_;
  int restarts_since_save_ = 0;
  std::string waiting_for_;

  std::string fatal_error_;  // Set a little before the job fails with it.
  bool cancelling_ = false;
  bool finishing_ = false;  // Training is over; only commits remain.
};

}  // namespace lockstep
