// Short training runs of a Llama on made-up tokens, which show whether and how fast a device
// learns.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "worker/comm/fabric.h"
#include "worker/doctor/comparison.h"
#include "worker/doctor/report.h"

namespace lockstep {

// The GPU lacks the precision that a trial asks for.
class UnsupportedPrecision : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A few steps of a tiny model, on one rank of the device.
Steps TrainTiny(Backend& backend, const std::string& precision = "fp32");
// The same in fp32 with ZeRO, by all the ranks of a mesh that has only `dp`.
Steps TrainTiny(Fabric& fabric);

// Trains what `ranks` ranks have on one rank of the CPU, in one microbatch. Gives the largest
// relative difference in a loss or a gradient norm, and throws if that is more than rounding.
double CompareWithCpu(const Steps& steps, int ranks, const std::string& precision = "fp32");

// With a model that keeps one rank of the device busy.
TrainingFigures MeasureTraining(Backend& backend);

// In bf16 and fp8, as far as the device has them. A GPU with room for it gets the benchmark's `1b`.
std::vector<TrainingFigures> MeasureSpeed(Backend& backend);

}  // namespace lockstep
