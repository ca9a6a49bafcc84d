// Does the state machine's work on checkpoint directories, on threads of its own.
#pragma once

#include <array>
#include <functional>
#include <memory>

#include "controller/core/events.h"

namespace lockstep {

class Storage {
 public:
  // `answer` is called with each task's result, from several threads.
  explicit Storage(const std::function<void(Event)>& answer);
  // Finishes the tasks that it has taken.
  ~Storage();

  // Does not block.
  void Submit(StorageTask task);

 private:
  class Lane;

  // A directory always uses the same lane, which keeps its tasks in order. Having several keeps
  // one slow disk from holding up every job.
  std::array<std::unique_ptr<Lane>, 4> lanes_;
};

}  // namespace lockstep
