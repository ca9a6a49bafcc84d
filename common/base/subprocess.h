// A child process that cannot outlive its parent.
#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace lockstep {

// The child has its own process group, so Ctrl-C reaches only the parent. The kernel kills it when
// the thread that started it ends, however that happens. Not thread-safe.
class Subprocess {
 public:
  // `command[0]` is a path. The descriptors become the child's standard output and error. Its
  // environment is this process's, changed by the `NAME=VALUE` of `settings`.
  static absl::StatusOr<std::unique_ptr<Subprocess>> Start(
      const std::vector<std::string>& command, int output = 1, int errors = 2,
      const std::vector<std::string>& settings = {});
  // Takes charge of a child that was started in another way, and has seen to its own end.
  static std::unique_ptr<Subprocess> Adopt(pid_t pid);

  Subprocess(const Subprocess&) = delete;
  Subprocess& operator=(const Subprocess&) = delete;
  // Kills the child if it still runs.
  ~Subprocess();

  pid_t pid() const { return pid_; }
  // Does nothing once the child has ended.
  void Signal(int signal) const;
  // The exit status, or 128 plus the signal that killed it. None if it still runs at the timeout.
  std::optional<int> Wait(absl::Duration timeout);

 private:
  explicit Subprocess(pid_t pid) : pid_(pid) {}

  pid_t pid_;
  std::optional<int> status_;
};

}  // namespace lockstep
