// Shows on standard error how far a long task has come.
#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>

namespace lockstep {

// A terminal gets a bar that is redrawn in place. Anything else gets a line every ten seconds, so a
// quick task leaves nothing in a log. Thread-safe.
class ProgressBar {
 public:
  // Counts bytes. A `total` of zero means that it is unknown. A negative `fd` shows nothing.
  ProgressBar(std::string_view label, int64_t total, int fd = 2);
  // Ends the bar's line.
  ~ProgressBar();

  void Add(int64_t bytes);
  void Set(int64_t bytes);

 private:
  using Clock = std::chrono::steady_clock;

  void Update();
  void Draw(Clock::time_point now);

  const std::string label_;
  const int64_t total_;
  const int fd_;
  const bool terminal_;
  const Clock::time_point start_ = Clock::now();

  std::mutex mutex_;
  int64_t done_ = 0;
  Clock::time_point last_drawn_ = start_;
  bool drawn_ = false;
};

}  // namespace lockstep
