// Jobs and workers as text, for people and for scripts.
#pragma once

#include <string>

#include "lockstep/v1/controller.pb.h"

namespace lockstep {

// One line, with the .proto's field names. Numbers read back exactly; those that JSON lacks are the
// strings "NaN", "Infinity" and "-Infinity".
std::string ToJson(const google::protobuf::Message& message);

std::string FormatJob(const v1::Job& job);
std::string FormatJobs(const v1::ListJobsResponse& jobs);
std::string FormatWorkers(const v1::ListWorkersResponse& workers);

// The state, and what the job waits for if it says.
std::string FormatState(const v1::Job& job);
// A bar with step, loss, speed, the time left at that speed, and what failures have cost.
std::string FormatProgress(const v1::Job& job, double tokens_per_second);

}  // namespace lockstep
