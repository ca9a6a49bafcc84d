// The controller's state in Prometheus's text format.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace lockstep {

class Runtime;

// An ended job's series stay this long, so that its last values are scraped.
inline constexpr absl::Duration kEndedJobsExported = absl::Minutes(15);

absl::StatusOr<std::string> PrometheusText(Runtime& runtime);

}  // namespace lockstep
