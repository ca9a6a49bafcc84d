// The file of `lockstep run --metrics`: one JSON line for each step.
#pragma once

#include <fstream>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "lockstep/v1/metrics.pb.h"

namespace lockstep {

// The file stays as it was until the first step is written. Then it keeps the lines of the steps
// before that one, so a resumed run continues it and a fresh run replaces it.
class MetricsFile {
 public:
  // InvalidArgument for a file that holds something else.
  static absl::StatusOr<MetricsFile> Open(const std::string& path);

  // Steps must follow one another without a gap.
  absl::Status Write(const v1::StepMetrics& metrics);

 private:
  explicit MetricsFile(std::string path) : path_(std::move(path)) {}

  absl::Status KeepStepsBefore(int step);

  std::string path_;
  std::ofstream file_;
  std::ostream* shared_ = nullptr;  // Instead of `file_`, if standard output or error goes there.
  int last_step_ = 0;
};

}  // namespace lockstep
