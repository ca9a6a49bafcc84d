// Writes the steps of jobs with a `tensorboard.directory` as they come in.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/access/path_policy.h"
#include "controller/monitor/event_file.h"

namespace lockstep {

class Runtime;

// Whether the job's directory, if it has one, could be written. Creates nothing.
absl::Status CheckTensorboardDirectory(const v1::JobSpec& job);

// A job has one file, which a restarted controller continues. The disk is touched on a thread of
// its own, and a failure there is logged and never harms the job.
class TensorboardWriter {
 public:
  // `runtime` must outlive this.
  TensorboardWriter(Runtime& runtime, PathPolicy paths);
  // Writes what is still due.
  ~TensorboardWriter();

 private:
  struct Run {
    std::optional<EventFile> file;
    absl::Status status;  // Of the last try.
    absl::Time next_try;
  };

  void Work(const std::stop_token& stop);
  void CatchUp(const std::string& id, bool ended);
  absl::Status Write(const std::string& id, std::optional<EventFile>& file) const;

  Runtime& runtime_;
  const PathPolicy paths_;
  std::map<std::string, Run> runs_;  // By job; thread_'s own.

  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::map<std::string, bool> changed_;  // By job: whether it has ended.
  std::jthread thread_;
};

}  // namespace lockstep
