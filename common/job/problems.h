// What is wrong with a job, field by field, so that a user can fix everything in one go.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"

namespace lockstep {

struct JobProblem {
  std::string field;  // A path such as `data.train[0].path`; empty for the job as a whole.
  std::string message;

  bool operator==(const JobProblem&) const = default;
};

// OK for no problems. Otherwise INVALID_ARGUMENT, with a `field: message` line for each of the
// first few dozen.
absl::Status JobProblemsToStatus(const std::vector<JobProblem>& problems);

}  // namespace lockstep
