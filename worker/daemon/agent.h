// A worker's side of the protocol: runs the attempts that it is assigned, and keeps the report of
// what it is doing. It knows neither gRPC nor libtorch.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>

#include "lockstep/v1/worker.pb.h"
#include "worker/trainer/engine.h"

namespace lockstep {

// Thread-safe.
class Agent final : private AttemptLink {
 public:
  Agent(Engine& engine, v1::Worker self, bool quiet);

  // Runs attempt after attempt on the calling thread, until Stop.
  void Run();
  void Stop();

  void OnAssignment(v1::Assignment assignment);
  // The whole report, now.
  v1::WorkerReport Report();
  // Waits until there is news since the last Report or a heartbeat is due. False if stopped.
  bool AwaitNews(const std::stop_token& stop);

 private:
  void ReportListening() override;
  void ReportReady() override;
  void ReportStep(const v1::StepMetrics& metrics) override;
  void ReportSave(const v1::SaveResult& result) override;
  bool IsGranted(int step) override;
  std::optional<StepOrder> AwaitGrant(int step) override;

  void RunAttempt(const v1::AttemptSpec& spec);
  template <typename Change>
  void UpdateReport(Change change);
  // Releases `lock`.
  void EndAttempt(std::unique_lock<std::mutex>& lock, bool abort);

  Engine& engine_;
  const bool quiet_;

  std::mutex mutex_;
  std::condition_variable orders_;
  std::condition_variable_any news_;
  v1::Assignment assignment_;
  v1::WorkerReport report_;
  bool has_news_ = false;
  bool wanted_ = false;  // The controller still wants the attempt in `report_`.
  bool stopping_ = false;

  // Keeps the attempt alive during Abort, without holding up reports. Taken after `mutex_`.
  std::mutex attempt_mutex_;
  std::unique_ptr<Attempt> attempt_;
};

}  // namespace lockstep
