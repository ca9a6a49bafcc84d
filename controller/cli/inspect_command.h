// `lockstep inspect`: lists a checkpoint and verifies it.
#pragma once

#include <ostream>
#include <string>

#include "absl/status/status.h"

namespace lockstep {

struct InspectOptions {
  std::string checkpoint;  // A run's directory, or one checkpoint's folder.
  bool json = false;
};

// Prints what can be read even of a damaged checkpoint, and then gives the error.
absl::Status RunInspect(const InspectOptions& options, std::ostream& out);

}  // namespace lockstep
