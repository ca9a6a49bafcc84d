#include "controller/server/outbox.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace lockstep {
namespace {

constexpr int kBatchSize = 32;
// gRPC's threads have most of a write's work still to do when the call returns.
constexpr int kRestPerWork = 3;
constexpr std::chrono::nanoseconds kLongestRest = std::chrono::milliseconds(10);

}  // namespace

Outbox::Outbox() : sender_([this](const std::stop_token& stop) { SendInBatches(stop); }) {}

ConnectionId Outbox::Attach(WorkerConnection& connection) {
  const std::scoped_lock lock(mutex_);
  connections_[++last_id_] = &connection;
  return last_id_;
}

void Outbox::Detach(ConnectionId id) {
  const std::scoped_lock lock(mutex_);
  connections_.erase(id);
  unsent_.erase(id);
}

void Outbox::Post(Effects& effects) {
  if (effects.assignments.empty() && effects.disconnects.empty()) return;
  const std::scoped_lock lock(mutex_);
  const bool was_idle = unsent_.empty();
  for (auto& [id, assignment] : effects.assignments) {
    if (connections_.contains(id)) unsent_[id] = std::move(assignment);
  }
  if (was_idle) SendBatch();
  if (!unsent_.empty()) backlog_.notify_one();
  for (const ConnectionId id : effects.disconnects) {
    if (connections_.contains(id)) connections_[id]->Cancel();
  }
}

void Outbox::SendInBatches(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (backlog_.wait(lock, stop, [this] { return !unsent_.empty(); })) {
    const auto start = std::chrono::steady_clock::now();
    SendBatch();
    const std::chrono::nanoseconds work = std::chrono::steady_clock::now() - start;
    lock.unlock();
    std::this_thread::sleep_for(std::min(kRestPerWork * work, kLongestRest));
    lock.lock();
  }
}

// In turn, so that no worker starves while assignments keep coming.
void Outbox::SendBatch() {
  for (int sent = 0; sent < kBatchSize && !unsent_.empty(); ++sent) {
    auto next = unsent_.upper_bound(last_served_);
    if (next == unsent_.end()) next = unsent_.begin();
    last_served_ = next->first;
    connections_.at(last_served_)->Send(std::move(next->second));
    unsent_.erase(next);
  }
}

}  // namespace lockstep
