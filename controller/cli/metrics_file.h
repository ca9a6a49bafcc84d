// The file of `lockstep run --metrics`: one JSON line for each step.
#pragma once

#include <fstream>
#include <string>

#include "absl/status/statusor.h"
#include "lockstep/v1/metrics.pb.h"

namespace lockstep {

// The file stays as it was until the first step is written. Then it keeps the lines of the steps
// before that one, so a resumed run continues it and a fresh run replaces it.
class MetricsFile {
 public:
  static absl::StatusOr<MetricsFile> Open(const std::string& path);

  // Steps must follow one another without a gap.
  absl::Status Write(const v1::StepMetrics& metrics);

 private:
  explicit MetricsFile(const std::string& path) : path_(path), file_(path, std::ios::app) {}

  absl::Status KeepStepsBefore(int step);

  std::string path_;
  std::ofstream file_;
  int last_step_ = 0;
};

}  // namespace lockstep
