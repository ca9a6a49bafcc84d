// The daemon's end of one engine: its messages, its vital signs and its death.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "lockstep/v1/engine.pb.h"
#include "worker/daemon/message_socket.h"
#include "worker/daemon/standby.h"
#include "worker/daemon/vital_signs.h"

namespace lockstep {

// Send and Observe are for any thread and never wait for the engine. The rest is for one thread.
class EngineProcess {
 public:
  // Hears each report on a thread of its own, and an empty one when the engine has hung up.
  using Listener = std::function<void(const v1::EngineReport&)>;

  static absl::StatusOr<std::unique_ptr<EngineProcess>> Start(Standby& standby, Listener listener);
  ~EngineProcess() { Kill(); }

  pid_t pid() const { return process_->pid(); }
  void Send(v1::EngineOrder order);

  // Notes that `interval` has passed. Calls are counted in place of time, which also passes while
  // the whole worker is suspended.
  void Tick(absl::Duration interval);
  // Sets `activity` and `driver_blocked`.
  void Observe(v1::AttemptReport& report);

  // As in `exited with status 3`. None if it still runs at the timeout.
  std::optional<std::string> AwaitEnd(absl::Duration timeout);
  // A function to a line, if it has crashed or been asked by DumpStack.
  std::string Stack() const;
  // Ends the engine, unless it cannot even run a signal handler.
  void DumpStack();
  // The listener still hears what the engine has sent, and then the empty report.
  void HangUp() { socket_.Close(); }
  // The listener hears nothing after this, though the process may take a while to go.
  void Kill();

 private:
  // How long one of the engine's counters has stood still.
  struct Stillness {
    void Tick(uint64_t now, absl::Duration interval);

    uint64_t count = 0;
    absl::Duration time;
  };

  EngineProcess(std::unique_ptr<Subprocess> process, Descriptor socket, Descriptor stack,
                std::shared_ptr<VitalSigns> signs, Listener listener);
  void Write(const std::stop_token& stop);

  const std::unique_ptr<Subprocess> process_;
  MessageSocket socket_;
  const Descriptor stack_;
  const std::shared_ptr<VitalSigns> signs_;

  std::mutex mutex_;
  std::condition_variable_any queued_;
  std::deque<v1::EngineOrder> outbox_;
  Stillness beats_;
  Stillness samples_;
  std::optional<v1::Activity> activity_;

  std::jthread reader_;
  std::jthread writer_;
};

}  // namespace lockstep
