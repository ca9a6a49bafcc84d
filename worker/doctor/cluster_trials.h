// Jobs of a tiny Llama on two ranks, through real daemons. Each trial throws what it finds wrong.
#pragma once

#include <map>
#include <string>

#include "worker/doctor/trial_cluster.h"

namespace lockstep {

// By kind of parallelism, the largest relative difference from one rank's losses and gradient
// norms.
std::map<std::string, double> TryParallelism(const TrialDevices& devices);

// By fault, the seconds that a job with a spare has lost to it. Its result must not change by a
// bit.
std::map<std::string, double> TryRecovery(const TrialDevices& devices);

}  // namespace lockstep
