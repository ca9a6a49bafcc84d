// Cuts what the state machine holds into answers of a bounded size.
#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "controller/core/controller.h"
#include "lockstep/v1/controller.pb.h"

namespace lockstep {

// The job with its metrics after `step`, or by default with the latest.
v1::Job WithMetrics(const Job& job, std::optional<int> step);

absl::StatusOr<v1::ListJobsResponse> PageOfJobs(const Controller& controller,
                                                const v1::ListJobsRequest& request);
absl::StatusOr<v1::ListWorkersResponse> PageOfWorkers(std::vector<v1::Worker> workers,
                                                      const v1::ListWorkersRequest& request);
absl::StatusOr<v1::ListMetricsResponse> PageOfMetrics(const Job& job,
                                                      const v1::ListMetricsRequest& request);

}  // namespace lockstep
