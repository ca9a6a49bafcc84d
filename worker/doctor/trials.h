// Short training runs of a Llama on made-up tokens, which show whether and how fast a device
// learns.
#pragma once

#include <vector>

#include "lockstep/v1/metrics.pb.h"
#include "worker/comm/fabric.h"
#include "worker/doctor/report.h"

namespace lockstep {

// A few steps of a tiny model in fp32, on one rank of the device.
std::vector<v1::StepMetrics> TrainTiny(Backend& backend);
// The same with ZeRO, by all the ranks of a mesh that has only `dp`.
std::vector<v1::StepMetrics> TrainTiny(Fabric& fabric);

// Trains what `ranks` ranks have on one rank of the CPU, in one microbatch. Gives the largest
// relative difference in a loss or a gradient norm, and throws if that is more than rounding.
double CompareWithCpu(const std::vector<v1::StepMetrics>& steps, int ranks);

// With a model that keeps one rank of the device busy.
TrainingFigures MeasureTraining(Backend& backend);

}  // namespace lockstep
