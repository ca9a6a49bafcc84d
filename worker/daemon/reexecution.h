// A fresh start for a worker whose thread or device is stuck, without its supervisor's help.
#pragma once

#include <string>
#include <vector>

namespace lockstep {

class Reexecution {
 public:
  // Made on the main thread, with `main`'s arguments.
  Reexecution(int argc, char** argv);

  // Replaces the process with a new run of its program, which keeps its pid. From any thread.
  [[noreturn]] void Run() const;

 private:
  std::string program_;
  std::vector<std::string> arguments_;
  int parent_death_signal_ = 0;
};

}  // namespace lockstep
