// The controller as a state machine. It has no clock, threads or I/O: the same events at the same
// times give the same effects.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "controller/core/events.h"
#include "controller/core/job.h"
#include "controller/core/options.h"

namespace lockstep {

class Controller {
 public:
  explicit Controller(const ControllerOptions& options);
  Controller(const Controller&) = delete;
  Controller& operator=(const Controller&) = delete;

  // `now` never goes back, and a Tick should come at least every tick_interval().
  Effects Apply(Event event, absl::Time now);
  absl::Duration tick_interval() const;

  // Null if it is unknown or forgotten. Valid until the next Apply.
  const Job* FindJob(const std::string& id) const;
  // Oldest first.
  std::vector<const Job*> Jobs() const;
  std::vector<v1::Worker> Workers() const;

 private:
  struct Worker {
    v1::Worker record;
    ConnectionId connection = 0;
    absl::Time last_heard;
    bool holds_attempt = false;  // By its own latest report.
    int port = 0;                // The rendezvous port of its latest attempt.
  };
  struct LiveJob {
    std::unique_ptr<Job> job;
    std::vector<Worker*> crew;  // By rank, while there is an attempt. Null where one was lost.
    int64_t announced_version = 0;
  };

  void On(event::Tick tick, Turn& turn);
  void On(event::Submit submit, Turn& turn);
  void On(const event::Command& command, Turn& turn);
  void On(const event::Report& report, Turn& turn);
  void On(event::Disconnected disconnected, Turn& turn);
  void On(event::Prepared prepared, Turn& turn);
  void On(event::Committed committed, Turn& turn);

  Worker* Admit(const event::Report& report, Turn& turn);
  void Lose(const std::string& worker_id, std::string_view how, Turn& turn);
  void UpdateState(Worker& worker);
  void Send(const Worker& worker, v1::Assignment assignment, Turn& turn) const;

  // Tells a job's workers what has changed, and lets them go when its attempt is over.
  void Announce(LiveJob& live, Turn& turn);
  void Schedule(Turn& turn);
  std::optional<int> ChoosePort(const Job& job);
  void RetireEndedJobs();
  Job* FindMutableJob(const std::string& id) const;

  const ControllerOptions options_;
  std::map<std::string, Worker> workers_;  // By id.
  std::map<ConnectionId, std::string> connections_;
  std::map<std::string, LiveJob> live_;  // By id.
  std::deque<std::unique_ptr<Job>> ended_;
  std::vector<Job*> submitted_;  // Live and ended, oldest first.
  int next_port_;
  bool should_schedule_ = false;
  absl::Time last_tick_ = absl::InfiniteFuture();
};

absl::Status NoSuchJobError(std::string_view id);

}  // namespace lockstep
