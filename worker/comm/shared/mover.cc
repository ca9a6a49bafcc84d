#include "worker/comm/shared/mover.h"

#include <emmintrin.h>

#include <algorithm>
#include <future>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"

namespace lockstep {
namespace {

// A few times what sleeping and being woken costs on a virtual machine.
constexpr std::chrono::microseconds kLongestSpin{300};
// After so many spins in vain, each half as long as the one before, a long one is tried again.
constexpr int kSpinCycle = 32;
// A peer that dies rings no bell.
constexpr std::chrono::milliseconds kCheckInterval{20};

}  // namespace

Mover::Mover(Members members, int rank, std::chrono::milliseconds timeout)
    : members_(std::move(members)), self_(members_[rank]), timeout_(timeout) {
  std::promise<void> entering;
  const std::future<void> entered = entering.get_future();
  helper_ = std::jthread([this, entering = std::move(entering)]() mutable {
    self_.Enter();
    entering.set_value();
    Help();
    self_.Exit();
  });
  entered.wait();
}

Mover::~Mover() { Abort(); }

absl::Status Mover::Start(std::shared_ptr<Operation> operation) {
  const std::scoped_lock lock(mutex_);
  if (!error_.ok()) return error_;
  operations_.push_back(std::move(operation));
  // Enough to fill a ring. A peer that keeps emptying it must not hold the caller for longer.
  constexpr int kMostPieces = 8;
  for (int pieces = 0; pieces < kMostPieces && Advance();) ++pieces;
  HandOver();
  return error_;
}

absl::Status Mover::Await(const Operation& operation) {
  std::unique_lock lock(mutex_);
  ++waiters_;
  Clock::time_point last_move = Clock::now();
  for (bool slept = false; error_.ok() && !operation.done();) {
    self_.helper.Disarm();
    if (Advance() || (!slept && Spin(lock))) {
      last_move = Clock::now();
      slept = false;
      continue;
    }
    self_.waiter.Arm();
    if (Advance() || operation.done()) continue;
    CheckPeers(Clock::now() - last_move);
    if (!error_.ok()) break;
    lock.unlock();
    self_.waiter.Sleep(kCheckInterval);
    lock.lock();
    slept = true;
  }
  if (--waiters_ == 0) self_.waiter.Disarm();
  HandOver();
  return operation.done() ? absl::OkStatus() : error_;
}

// With more ranks than cores, the peer may need this very core, and spinning soon dwindles away.
bool Mover::Spin(std::unique_lock<std::mutex>& lock) {
  const auto end = Clock::now() + kLongestSpin / (int64_t{1} << vain_spins_);
  while (Clock::now() < end && !operations_.empty()) {
    lock.unlock();
    for (int i = 0; i < 8; ++i) _mm_pause();
    lock.lock();
    if (Advance()) {
      vain_spins_ = 0;
      return true;
    }
  }
  vain_spins_ = (vain_spins_ + 1) % kSpinCycle;
  return false;
}

void Mover::Abort() {
  const std::scoped_lock lock(mutex_);
  Fail(absl::AbortedError("the group was aborted"));
}

void Mover::Help() {
  for (;;) {
    self_.helper.Sleep();
    const std::scoped_lock lock(mutex_);
    HandOver();
    if (!error_.ok()) return;
  }
}

bool Mover::Advance() {
  bool moved = false;
  absl::InlinedVector<int, 8> busy;
  for (auto at = operations_.begin(); at != operations_.end();) {
    Operation& operation = **at;
    if (std::ranges::find(busy, operation.queue()) == busy.end()) {
      const absl::StatusOr<bool> result = operation.Advance();
      if (!result.ok()) {
        Fail(result.status());
        return false;
      }
      moved |= *result;
      if (operation.done()) {
        at = operations_.erase(at);
        continue;
      }
      busy.push_back(operation.queue());
    }
    ++at;
  }
  return moved;
}

void Mover::CheckPeers(Clock::duration idle) {
  for (const std::shared_ptr<Operation>& operation : operations_) {
    for (const int peer : operation->Awaited()) {
      const Member::State state = members_[peer].Check();
      const bool gone = state == Member::State::kLeft || state == Member::State::kDead;
      if (!gone && idle < timeout_) continue;
      // It may have done its part just before it went.
      if (std::ranges::count(operation->Awaited(), peer) == 0) continue;
      const std::string silent = absl::StrCat("not answered for ", timeout_.count() / 1e3, " s");
      Fail(absl::UnavailableError(absl::StrCat("rank ", peer, " of the group has ",
                                               !gone                           ? silent
                                               : state == Member::State::kDead ? "died"
                                                                               : "left")));
      return;
    }
  }
}

void Mover::HandOver() {
  if (waiters_ > 0 || !error_.ok()) return;
  // What is yet to arrive can stay in the rings until it is awaited, if it fits.
  const auto holds_up_a_peer = [&] {
    double backlog = 0;
    for (const auto& operation : operations_) backlog += operation->Backlog();
    return backlog > 1;
  };
  if (!holds_up_a_peer()) {
    self_.helper.Disarm();
    return;
  }
  self_.helper.Arm();
  if (Advance() && holds_up_a_peer()) self_.helper.Ring();
}

void Mover::Fail(absl::Status error) {
  if (!error_.ok()) return;
  error_ = std::move(error);
  operations_.clear();
  self_.Leave();
  self_.helper.Arm();
  self_.helper.Ring();
  for (int rank = 0; rank < members_.size(); ++rank) members_[rank].waiter.Ring();
}

}  // namespace lockstep
