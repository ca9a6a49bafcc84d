// `lockstep schedule`: shows a pipeline schedule for equal stages, without a model or workers.
#pragma once

#include <ostream>
#include <string>

#include "absl/status/status.h"

namespace lockstep {

struct ScheduleOptions {
  std::string schedule;
  int pp = 1;
  int microbatches = 1;
  int chunks = 0;  // Zero takes the schedule's default.
  int slices = 1;
  std::string costs = "1,1,1,0";  // F,B,W,COMM.
  bool forward_only = false;
  std::string svg;  // A file to draw the schedule in, if not empty.
  bool json = false;
};

// Bad options give INVALID_ARGUMENT.
absl::Status RunSchedule(const ScheduleOptions& options, std::ostream& out);

}  // namespace lockstep
