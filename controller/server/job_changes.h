// What it means that a job differs from the one that saved the checkpoint it starts from.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "lockstep/v1/job.pb.h"

namespace lockstep {

// Refuses, by field, the changes that no worker would notice. Workers compare the tensors' names
// and shapes, but only if the job `trains`: otherwise none loads them, and any change is refused.
absl::Status CheckModelChanges(const v1::ModelSpec& saved, const v1::ModelSpec& model, bool trains);

// The changed fields that decide which samples a data position stands for.
std::vector<std::string> SampleOrderChanges(const v1::JobSpec& saved, const v1::JobSpec& job);

}  // namespace lockstep
