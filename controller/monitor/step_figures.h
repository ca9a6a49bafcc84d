// The figures of a step that are exported, so that Prometheus and TensorBoard show the same ones.
#pragma once

#include <vector>

#include "lockstep/v1/metrics.pb.h"

namespace lockstep {

struct StepFigure {
  const char* tag;     // In TensorBoard.
  const char* metric;  // In Prometheus, after `lockstep_job_`.
  const char* help;
  double value = 0;
};

// Those that the step has.
std::vector<StepFigure> FiguresOf(const v1::StepMetrics& step);

}  // namespace lockstep
