#include "worker/daemon/reexecution.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <system_error>

#include "absl/strings/numbers.h"
#include "common/base/log.h"

namespace lockstep {
namespace {

constexpr const char* kRunningProgram = "/proc/self/exe";

// Gloo's sockets would otherwise stay open, and peers would go on waiting for them.
void CloseFilesOnExec() {
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", error), end;
       !error && entry != end; entry.increment(error)) {
    int fd = 0;
    if (absl::SimpleAtoi(entry->path().filename().string(), &fd) && fd > STDERR_FILENO) {
      fcntl(fd, F_SETFD, FD_CLOEXEC);
    }
  }
}

}  // namespace

Reexecution::Reexecution(int argc, char** argv) : arguments_(argv, argv + argc) {
  std::error_code ignored;
  program_ = std::filesystem::read_symlink(kRunningProgram, ignored);
  prctl(PR_GET_PDEATHSIG, &parent_death_signal_);
}

void Reexecution::Run() const {
  std::vector<std::string> words = arguments_;
  std::vector<char*> arguments(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
  // The setting is a thread's, and only the calling thread goes on.
  prctl(PR_SET_PDEATHSIG, parent_death_signal_);
  CloseFilesOnExec();
  // By its path, the process keeps its name. The link still works if the file has been removed.
  execv(program_.c_str(), arguments.data());
  execv(kRunningProgram, arguments.data());
  Log("cannot re-execute " + program_ + ": " + std::generic_category().message(errno));
  std::_Exit(1);
}

}  // namespace lockstep
