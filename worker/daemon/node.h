// `lockstep-worker --workers`: starts a node's workers, and keeps them running.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"

namespace lockstep {

struct NodeOptions {
  std::vector<std::string> arguments;  // This process's own, without the program.
  int workers = 1;
  std::string name;  // Worker i is NAME-i.
};

// Gives worker i `--local-rank i`. A stop signal is passed on, and this returns once all have
// ended. One that dies is started again, unless it fails in its first seconds, as all its
// successors would.
absl::Status RunNode(const NodeOptions& options);

}  // namespace lockstep
