// Turns a job as a user wrote it into one that can run. docs/jobs.md has the defaults and rules.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "common/job/problems.h"
#include "lockstep/v1/job.pb.h"

namespace lockstep {

// Fills in every default and validates, without touching a file. Paths must be absolute.
// Resolving a resolved job changes nothing. A failure is INVALID_ARGUMENT and lists every problem;
// they are also appended to `problems`, if given.
//
// In the result every `optional` field that applies is set. `parallelism.costs` stays unset unless
// the job gives it.
absl::StatusOr<v1::JobSpec> ResolveJob(v1::JobSpec spec,
                                       std::vector<JobProblem>* problems = nullptr);

}  // namespace lockstep
