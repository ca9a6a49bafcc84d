#include "common/base/subprocess.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace lockstep {
namespace {

constexpr int kCannotExecute = 127;
constexpr int kSignalBase = 128;

// The parent has other threads, so only async-signal-safe calls are allowed here.
[[noreturn]] void BecomeChild(char* const* arguments, pid_t parent, int output, int errors) {
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, nullptr);
  setpgid(0, 0);
  // Outside the terminal's foreground group, a write to it might otherwise stop the process.
  (void)signal(SIGTTOU, SIG_IGN);
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent && dup2(output, 1) >= 0 &&
      dup2(errors, 2) >= 0) {
    execv(arguments[0], arguments);
  }
  _exit(kCannotExecute);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Subprocess>> Subprocess::Start(
    const std::vector<std::string>& command, int output, int errors) {
  const std::string context = absl::StrCat("cannot run ", command[0]);
  if (access(command[0].c_str(), X_OK) != 0) return absl::ErrnoToStatus(errno, context);
  std::vector<std::string> words = command;
  std::vector<char*> arguments(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) return absl::ErrnoToStatus(errno, context);
  if (pid == 0) BecomeChild(arguments.data(), parent, output, errors);
  return std::unique_ptr<Subprocess>(new Subprocess(pid));
}

Subprocess::~Subprocess() {
  Signal(SIGKILL);
  if (!status_) waitpid(pid_, nullptr, 0);
}

void Subprocess::Signal(int signal) const {
  if (!status_) kill(pid_, signal);
}

std::optional<int> Subprocess::Wait(absl::Duration timeout) {
  const absl::Time deadline = absl::Now() + timeout;
  while (!status_) {
    int status = 0;
    if (waitpid(pid_, &status, WNOHANG) != 0) {
      status_ = WIFSIGNALED(status) ? kSignalBase + WTERMSIG(status) : WEXITSTATUS(status);
    } else if (absl::Now() >= deadline) {
      break;
    } else {
      absl::SleepFor(absl::Milliseconds(5));
    }
  }
  return status_;
}

}  // namespace lockstep
