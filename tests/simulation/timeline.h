// Simulated time and chance. A seed decides everything that happens.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <random>
#include <utility>

#include "absl/time/time.h"

namespace lockstep::simulation {

class Timeline {
 public:
  explicit Timeline(uint64_t seed) : random_(seed) {}

  // In seconds.
  double now() const { return now_; }
  absl::Time clock() const { return absl::UnixEpoch() + absl::Seconds(now_); }

  // Actions for the same time run in the order given.
  void At(double time, std::function<void()> action) { actions_.emplace(time, std::move(action)); }
  void After(double seconds, std::function<void()> action) {
    At(now_ + seconds, std::move(action));
  }
  // There is always one, since the controller ticks or is about to start.
  void RunNext() {
    const auto next = actions_.extract(actions_.begin());
    now_ = next.key();
    next.mapped()();
  }

  // The standard's distributions differ between libraries, and a seed must not.
  int Pick(size_t count) { return static_cast<int>(random_() % count); }
  double Between(double low, double high) {
    return low + (high - low) * static_cast<double>(random_() >> 11) * 0x1p-53;
  }
  bool Chance(double probability) { return Between(0, 1) < probability; }

 private:
  std::mt19937_64 random_;
  double now_ = 0;
  std::multimap<double, std::function<void()>> actions_;
};

}  // namespace lockstep::simulation
