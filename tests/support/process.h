// Lockstep's real programs as child processes of a test, and the files that they work on.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "common/base/subprocess.h"
#include "tests/support/folder.h"

namespace lockstep {

// Side by side, as after `./dev build`.
inline constexpr const char* kCliProgram = "tests/support/bin/lockstep";
inline constexpr const char* kControllerProgram = "tests/support/bin/lockstep-controller";
inline constexpr const char* kWorkerProgram = "tests/support/bin/lockstep-worker";
// See fake_worker.cc.
inline constexpr const char* kFakeWorkerProgram = "tests/support/fake_worker";
// See troubled_worker.cc.
inline constexpr const char* kTroubledWorkerProgram = "tests/support/troubled_worker";

// Empty if there is no such file.
std::string ReadText(const std::string& path);
// Gives `path`.
std::string WriteText(const std::string& path, const std::string& text);

// Waits for `condition`, far longer than it should ever take. Throws, which fails the test, with
// `describe()` if it does not come.
void Await(const std::function<bool()>& condition, const std::function<std::string()>& describe);

std::vector<pid_t> ChildrenOf(pid_t parent);
// The process that trains for a worker's `daemon`, once there is one.
pid_t EngineOf(pid_t daemon);
void AwaitGone(const std::vector<pid_t>& pids);

struct Outcome {
  int status = 0;
  std::string out;
  std::string err;
};

// Killed when it is dropped.
class Process {
 public:
  explicit Process(const std::vector<std::string>& command);

  pid_t pid() const { return child_->pid(); }
  void Signal(int signal) const { child_->Signal(signal); }
  std::string out() const { return ReadText(folder_ + "/out"); }
  std::string err() const { return ReadText(folder_ + "/err"); }

  // Waits until either output holds `text`.
  void AwaitOutput(const std::string& text) const;
  bool running() const { return !child_->Wait(absl::ZeroDuration()); }
  Outcome Finish();

 private:
  std::string folder_;
  std::unique_ptr<Subprocess> child_;
};

inline Outcome RunProgram(const std::vector<std::string>& command) {
  return Process(command).Finish();
}

}  // namespace lockstep
