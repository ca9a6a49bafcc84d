#include "common/corpus/cache_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <tuple>

namespace lockstep {

absl::StatusOr<bool> CacheLock::TryAcquire() {
  held_.reset();
  Descriptor file(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666));
  if (file.get() < 0) return absl::ErrnoToStatus(errno, "cannot create " + path_);
  if (flock(file.get(), LOCK_EX | LOCK_NB) == 0) {
    held_ = std::move(file);
    return Renew();
  }
  if (errno != EWOULDBLOCK) return absl::ErrnoToStatus(errno, "cannot lock " + path_);

  uint64_t beat = 0;
  std::ignore = pread(file.get(), &beat, sizeof(beat), 0);
  if (std::exchange(beat_, beat) != beat) beat_seen_ = Clock::now();
  if (Clock::now() - beat_seen_ < patience_) return false;
  // The holder keeps its lock, but on a file that nobody else will open.
  beat_seen_ = Clock::now();
  if (unlink(path_.c_str()) == 0 || errno == ENOENT) return false;
  return absl::ErrnoToStatus(errno, "cannot take over " + path_);
}

bool CacheLock::Renew() {
  const int64_t beat = Clock::now().time_since_epoch().count();
  std::ignore = pwrite(held_->get(), &beat, sizeof(beat), 0);
  struct stat own = {};
  struct stat named = {};
  return fstat(held_->get(), &own) == 0 && stat(path_.c_str(), &named) == 0 &&
         own.st_ino == named.st_ino;
}

}  // namespace lockstep
