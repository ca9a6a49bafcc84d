// The workers' connections, and the assignments on their way to them.
//
// A large job's ranks all get a new grant at once. Sent in one go, those would hold up every other
// call to the controller, so they leave in batches, from a thread of their own.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

#include "controller/core/events.h"

namespace lockstep {

// The controller's end of a worker's stream. Neither call may block or call the runtime.
class WorkerConnection {
 public:
  virtual ~WorkerConnection() = default;

  virtual void Send(v1::Assignment assignment) = 0;
  virtual void Cancel() = 0;
};

// Thread-safe.
class Outbox {
 public:
  Outbox();

  // The connection is used until Detach returns.
  ConnectionId Attach(WorkerConnection& connection);
  void Detach(ConnectionId id);

  // Takes the assignments and disconnects out of `effects`.
  void Post(Effects& effects);

 private:
  void SendInBatches(const std::stop_token& stop);
  // Needs `mutex_`.
  void SendBatch();

  std::mutex mutex_;
  std::condition_variable_any backlog_;
  ConnectionId last_id_ = 0;
  ConnectionId last_served_ = 0;
  std::map<ConnectionId, WorkerConnection*> connections_;
  // An assignment is whole, so a newer one replaces one that is still here.
  std::map<ConnectionId, v1::Assignment> unsent_;
  std::jthread sender_;
};

}  // namespace lockstep
