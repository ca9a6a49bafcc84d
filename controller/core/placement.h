// Chooses the workers for a job's ranks.
#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/v1/cluster.pb.h"

namespace lockstep {

// One IDLE worker for each rank. All have one type of device (GPUs if enough are idle) and the
// job's kinds of block. They are on few hosts, with each tensor-parallel group on one where
// possible. A failure's message says what the job waits for.
absl::StatusOr<std::vector<const v1::Worker*>> PlaceJob(const v1::JobSpec& job,
                                                        std::span<const v1::Worker* const> workers);

// The worker's own setting, or else its share of the cores that it has in common with others.
int ThreadsFor(const v1::Worker& worker, std::span<const v1::Worker* const> workers);

}  // namespace lockstep
