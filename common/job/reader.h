// Reads a job written as YAML or JSON.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "lockstep/v1/job.pb.h"

namespace lockstep {

// The resolved job in a file, whose relative paths are taken from the file's folder. Problems of
// syntax and of meaning are listed together. Every failure is INVALID_ARGUMENT and names the file.
absl::StatusOr<v1::JobSpec> ReadJobFile(const std::string& path);

// The same for text. Relative paths are taken from `folder`, and refused if it is empty.
absl::StatusOr<v1::JobSpec> ReadJob(std::string_view text, const std::string& folder = "");

// Only what the text says, without defaults or validation: for changing a job before ResolveJob.
absl::StatusOr<v1::JobSpec> ParseJob(std::string_view text, const std::string& folder = "");

}  // namespace lockstep
