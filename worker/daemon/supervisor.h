// Runs a worker's attempts in an engine process, and replaces the engine after any that did not end
// cleanly. Killing it is the one abort that no library or driver can get wrong.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "lockstep/v1/engine.pb.h"
#include "worker/daemon/engine_process.h"
#include "worker/daemon/standby.h"

namespace lockstep {

class Supervisor {
 public:
  class Listener {
   public:
    virtual ~Listener() = default;

    // `news` holds one thing that is new. On another thread, from Run until Retire.
    virtual void OnProgress(const v1::AttemptReport& news) = 0;
    virtual void Say(std::string_view message, bool is_error) = 0;
  };

  // Peers reach the engine at `address`. It has `teardown_timeout` to leave an attempt that ended
  // cleanly, and again to be gone once it is killed.
  Supervisor(Standby& standby, std::string address, absl::Duration teardown_timeout);
  ~Supervisor();

  // These are for the main thread.

  // Starts the first engine, and gives its description. Later ones get the device that it chose.
  absl::StatusOr<v1::Worker> Open(const std::string& device);
  // Makes sure of an engine that has the device open, and of a standby.
  absl::Status Renew(Listener& listener);
  // Forgets the last attempt. Grant and End are about the next Run from here on.
  void Begin();
  // Gives nothing if the attempt ended cleanly.
  std::optional<v1::Failure> Run(const v1::AttemptSpec& spec, Listener& listener);
  // After Run: kills the engine, unless the attempt ended cleanly.
  void Retire();

  // These are for any thread, and never wait for the engine.

  void Grant(const v1::Assignment& assignment);
  void End(bool cleanly);
  // Adds what the engine is doing, while it runs an attempt.
  void Observe(v1::AttemptReport& report);

 private:
  enum class Ending : uint8_t { kNone, kClean, kAbort };

  absl::StatusOr<v1::Worker> Replace(const std::string& device, bool describe);
  void OnReport(const v1::EngineReport& report);
  // Watches the engine until it answers or dies. Gives nothing if `give_up` says so first, which is
  // asked at each tick and change, with the time since it was last asked.
  std::optional<v1::EngineReport> AwaitAnswer(std::unique_lock<std::mutex>& lock,
                                              absl::FunctionRef<bool(absl::Duration)> give_up);
  std::string CauseOfDeath();
  v1::Failure OnDeath(Listener& listener);
  void OnGivenUp(bool late, Listener& listener);

  Standby& standby_;
  const std::string address_;
  const absl::Duration teardown_timeout_;
  std::string device_;
  std::unique_ptr<EngineProcess> engine_;  // Other threads use it only while `running_`.
  bool fit_ = false;                       // It can take an attempt.

  std::mutex mutex_;
  std::condition_variable changed_;
  Listener* listener_ = nullptr;
  std::optional<v1::EngineReport> answer_;  // The first since the order; empty if it has hung up.
  v1::EngineOrder grant_;
  Ending ending_ = Ending::kNone;
  bool running_ = false;
};

}  // namespace lockstep
