#include "controller/cli/metrics_file.h"

#include <cerrno>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "controller/cli/format.h"
#include "google/protobuf/json/json.h"

namespace lockstep {
namespace {

absl::Status WriteError(const std::string& path, int error) {
  return absl::FailedPreconditionError(
      absl::StrCat("--metrics: cannot write ", path, ": ", std::generic_category().message(error)));
}

}  // namespace

absl::StatusOr<MetricsFile> MetricsFile::Open(const std::string& path) {
  // It often lies beside the checkpoints, in a folder that the first run has yet to make.
  std::error_code ignored;
  std::filesystem::create_directories(std::filesystem::path(path).parent_path(), ignored);
  MetricsFile file(path);
  if (!file.file_) return WriteError(path, errno);
  return file;
}

absl::Status MetricsFile::KeepStepsBefore(int step) {
  std::error_code error;
  if (!std::filesystem::is_regular_file(path_, error)) return absl::OkStatus();
  std::ifstream old(path_);
  google::protobuf::json::ParseOptions options;
  options.ignore_unknown_fields = true;
  size_t kept = 0;
  for (std::string line; std::getline(old, line) && !old.eof(); kept += line.size() + 1) {
    v1::StepMetrics metrics;
    if (!google::protobuf::json::JsonStringToMessage(line, &metrics, options).ok() ||
        metrics.step() < 1 || metrics.step() >= step) {
      break;
    }
  }
  std::filesystem::resize_file(path_, kept, error);
  return error ? WriteError(path_, error.value()) : absl::OkStatus();
}

absl::Status MetricsFile::Write(const v1::StepMetrics& metrics) {
  if (last_step_ == 0) {
    RETURN_IF_ERROR(KeepStepsBefore(metrics.step()));
  } else if (metrics.step() != last_step_ + 1) {
    return absl::DataLossError(absl::StrCat("--metrics: ", path_, " ends at step ", last_step_,
                                            ", because training got too far ahead of it"));
  }
  last_step_ = metrics.step();
  file_ << ToJson(metrics) << '\n' << std::flush;
  return file_ ? absl::OkStatus() : WriteError(path_, errno);
}

}  // namespace lockstep
