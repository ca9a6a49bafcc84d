// Turns SIGINT and SIGTERM into ordinary calls.
#pragma once

#include <functional>
#include <thread>

namespace lockstep {

// Holds both signals back from this thread and from those it starts. Call it before starting any.
void BlockStopSignals();

// Calls `on_signal` on a thread of its own for each, including one that was held back.
class StopSignalWatcher {
 public:
  explicit StopSignalWatcher(std::function<void()> on_signal);
  ~StopSignalWatcher();

 private:
  std::jthread thread_;
};

}  // namespace lockstep
