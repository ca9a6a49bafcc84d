// A worker's side of the protocol: runs the attempts that it is assigned, and keeps the report of
// what it is doing. It knows neither gRPC nor libtorch.
#pragma once

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/access/path_policy.h"
#include "lockstep/v1/worker.pb.h"
#include "worker/trainer/engine.h"

namespace lockstep {

struct AgentOptions {
  // From Drain until the process must be gone. The default fits within Kubernetes' own.
  absl::Duration grace_period = absl::Seconds(25);
  // How long an attempt that has been ended may take to stop.
  absl::Duration teardown_timeout = absl::Seconds(15);
  // The controller has checked each job too, but links can differ between hosts, or appear later.
  PathPolicy paths;
  bool quiet = false;
};

// Thread-safe.
class Agent final : private AttemptLink {
 public:
  Agent(Engine& engine, v1::Worker self, const AgentOptions& options);

  // Runs attempt after attempt on the calling thread, until it is stopped or has drained. An error
  // means that the engine is of no more use in this process.
  absl::Status Run();
  void Stop();
  // Asks the controller to move the job elsewhere, and then lets Run return.
  void Drain();
  // Whether it has been asked to stop or to drain.
  bool leaving();
  // Waits until Run is late, in letting go of an attempt or in draining, and says how. Only the end
  // of the process helps then. Gives nothing if stopped.
  std::optional<std::string> AwaitOverdue(const std::stop_token& stop);

  void OnAssignment(v1::Assignment assignment);
  // The attempt goes on, as far as it was granted.
  void OnDisconnected();
  // The whole report, now.
  v1::WorkerReport Report();
  // Waits until there is news since the last Report or a heartbeat is due. False if stopped.
  bool AwaitNews(const std::stop_token& stop);

  // Logs with the job, attempt, rank and step, if there is an attempt.
  void Say(std::string_view message, bool is_error = false);

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr Clock::time_point kNever = Clock::time_point::max();

  void ReportListening() override;
  void ReportReady() override;
  void ReportStep(const v1::StepMetrics& metrics) override;
  void ReportSave(const v1::SaveResult& result) override;
  bool IsGranted(int step) override;
  std::optional<StepOrder> AwaitGrant(int step) override;

  absl::Status RunAttempt(Attempt* attempt, const v1::JobSpec& job);
  template <typename Change>
  void UpdateReport(Change change);

  // The rest need `mutex_`.
  void Announce(Clock::duration delay = {});
  void Acknowledge();
  void UpdateDraining();
  // Releases `lock`.
  void EndAttempt(std::unique_lock<std::mutex>& lock, bool abort);

  Engine& engine_;
  const AgentOptions options_;

  std::mutex mutex_;
  std::condition_variable orders_;
  std::condition_variable_any news_;
  std::condition_variable_any deadlines_;
  v1::Assignment assignment_;
  v1::WorkerReport report_;
  // Shared, so that it can be asked and aborted without the lock, which would hold up reports.
  std::shared_ptr<Attempt> attempt_;
  int rank_ = 0;
  int ranks_ = 1;
  int step_ = 0;  // The last that was begun.
  Clock::time_point step_start_;
  Clock::time_point news_due_ = kNever;
  bool connected_ = false;
  bool wanted_ = false;  // The controller still wants the attempt in `report_`.
  bool stopping_ = false;
  Clock::time_point teardown_deadline_ = kNever;
  Clock::time_point grace_deadline_ = kNever;
  Clock::time_point answer_deadline_ = kNever;  // While draining, for a word from the controller.
};

}  // namespace lockstep
