// A job's pipeline schedule, for the status page.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "lockstep/v1/cluster.pb.h"

namespace lockstep {

// Stages x microbatches x slices. A longer schedule is drawn with fewer microbatches.
inline constexpr int kMaxDrawnUnits = 2048;

// An SVG of one step in the job's present layout, simulated with stages of equal cost.
absl::StatusOr<std::string> DrawSchedule(const v1::Job& job);

}  // namespace lockstep
