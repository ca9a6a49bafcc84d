// Drives one rank's operations in a group until they are done, or cannot be.
//
// The thread that starts or awaits an operation moves its bytes, so most need no other thread. A
// helper takes over only while a peer could otherwise be kept waiting.
#pragma once

#include <chrono>
#include <list>
#include <memory>
#include <mutex>
#include <thread>

#include "absl/status/status.h"
#include "worker/comm/shared/operation.h"

namespace lockstep {

// Thread-safe. The first error ends all operations and makes this rank leave the group.
class Mover {
 public:
  // A wait fails when nothing has moved for `timeout`.
  Mover(Members members, int rank, std::chrono::milliseconds timeout);
  ~Mover();

  const Members& members() const { return members_; }

  absl::Status Start(std::shared_ptr<Operation> operation);
  absl::Status Await(const Operation& operation);
  // Once this returns, no operation's memory is touched again.
  void Abort();

 private:
  using Clock = std::chrono::steady_clock;

  void Help();
  // Whether anything moved in a short while.
  bool Spin(std::unique_lock<std::mutex>& lock);

  // These need the lock.
  bool Advance();
  void CheckPeers(Clock::duration idle);
  void HandOver();
  void Fail(absl::Status error);

  const Members members_;
  Member& self_;
  const std::chrono::milliseconds timeout_;
  std::mutex mutex_;
  std::list<std::shared_ptr<Operation>> operations_;  // Unfinished, the oldest first.
  absl::Status error_;
  int waiters_ = 0;
  int vain_spins_ = 0;  // In a row.
  std::jthread helper_;
};

}  // namespace lockstep
