// The settings and limits of the controller's state machine.
#pragma once

#include <cstddef>

#include "absl/time/time.h"

namespace lockstep {

struct ControllerOptions {
  int first_port = 29500;
  int last_port = 29599;
  // A worker that is silent for this long is lost.
  absl::Duration worker_timeout = absl::Seconds(10);
  // A cancelled job that makes no progress for this long is ended without a save.
  absl::Duration stop_timeout = absl::Seconds(60);
  // Restarts in a row without a new checkpoint.
  int max_restarts = 5;
};

inline constexpr size_t kMaxPortTries = 10;
// How long the other ranks have, after one fails, to name the real cause or deliver a save.
inline constexpr absl::Duration kFailureGrace = absl::Seconds(5);

inline constexpr size_t kMaxLiveJobs = 1000;
inline constexpr size_t kMaxEndedJobs = 1000;
inline constexpr size_t kMaxEndedJobsWithMetrics = 16;
inline constexpr size_t kMaxEventsPerJob = 200;
inline constexpr size_t kMaxMetricsPerJob = 20000;
inline constexpr size_t kMaxListedCheckpoints = 200;

}  // namespace lockstep
