#include "worker/comm/timeline.h"

namespace lockstep {
namespace {

// Readers fold the entries. This bounds them during a long evaluation that nobody asks about.
constexpr size_t kMaxEntries = 4096;

}  // namespace

void Timeline::BeginStep(int step, std::string operation) { Add({step, std::move(operation)}); }

void Timeline::Begin(std::string operation) { Add({Latest().step, std::move(operation)}); }

void Timeline::Renew() {
  const std::scoped_lock lock(mutex_);
  if (!entries_.empty()) entries_.back().activity.since = std::chrono::steady_clock::now();
}

std::optional<Timeline::Activity> Timeline::Now() {
  const std::scoped_lock lock(mutex_);
  if (entries_.empty()) return std::nullopt;
  Fold();
  return entries_.front().activity;
}

double Timeline::TakeBusySeconds(int step) {
  const std::scoped_lock lock(mutex_);
  Fold();
  const double seconds = busy_seconds_[step];
  busy_seconds_.erase(busy_seconds_.begin(), busy_seconds_.upper_bound(step));
  return seconds;
}

Timeline::Activity Timeline::Latest() {
  const std::scoped_lock lock(mutex_);
  return entries_.empty() ? Activity() : entries_.back().activity;
}

void Timeline::Add(Activity activity) {
  activity.since = std::chrono::steady_clock::now();
  Entry entry = {std::move(activity), Marker(device_)};
  const std::scoped_lock lock(mutex_);
  entries_.push_back(std::move(entry));
  if (entries_.size() > kMaxEntries) Fold();
}

void Timeline::Fold() {
  for (; entries_.size() > 1 && entries_[1].start.reached(); entries_.pop_front()) {
    const auto& [activity, start] = entries_.front();
    if (!activity.waiting) busy_seconds_[activity.step] += entries_[1].start.SecondsSince(start);
  }
}

}  // namespace lockstep
