// Whether two runs of a job agree.
#pragma once

#include <string_view>
#include <vector>

#include "lockstep/v1/metrics.pb.h"

namespace lockstep {

using Steps = std::vector<v1::StepMetrics>;

// Gives the largest relative difference in a loss or a gradient norm, and throws if that is above
// `tolerance`. `where` says how `expected` was run, as in "on one CPU rank".
double CompareSteps(const Steps& found, const Steps& expected, double tolerance,
                    std::string_view where);

// What the order of fp32 sums can change in a few steps.
inline constexpr double kFp32Tolerance = 1e-4;

}  // namespace lockstep
