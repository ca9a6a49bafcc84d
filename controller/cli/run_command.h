// `lockstep run`: one job on a private cluster on this machine.
#pragma once

#include <string>

#include "absl/status/status.h"

namespace lockstep {

struct RunOptions {
  std::string job_file;
  std::string metrics_file;
  std::string worker_program;  // Empty for the lockstep-worker beside this program.
  std::string device = "auto";
  int threads = 0;
  bool json = false;
};

// Call it from `main`, before any thread is started. The first SIGINT or SIGTERM cancels the job,
// which saves; the second ends it at once.
absl::Status RunLocally(const RunOptions& options);

}  // namespace lockstep
