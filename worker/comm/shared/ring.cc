#include "worker/comm/shared/ring.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <ctime>

namespace lockstep {
namespace {

constexpr uint32_t kIdle = 0;
constexpr uint32_t kArmed = 1;
constexpr uint32_t kRung = 2;

bool Change(std::atomic<uint32_t>& state, uint32_t from, uint32_t to) {
  return state.load() == from && state.compare_exchange_strong(from, to);
}

}  // namespace

void Bell::Arm() { Change(state_, kIdle, kArmed); }

void Bell::Disarm() { Change(state_, kArmed, kIdle); }

// std::atomic's own wait and notify work only within a process.
void Bell::Ring() {
  if (Change(state_, kArmed, kRung)) syscall(SYS_futex, &state_, FUTEX_WAKE, INT_MAX);
}

void Bell::Sleep(std::optional<std::chrono::milliseconds> limit) {
  const int64_t milliseconds = limit ? limit->count() : 0;
  const timespec time = {.tv_sec = milliseconds / 1000, .tv_nsec = milliseconds % 1000 * 1'000'000};
  for (uint32_t seen = state_; seen != kRung; seen = state_) {
    syscall(SYS_futex, &state_, FUTEX_WAIT, seen, limit ? &time : nullptr);
    if (limit) break;
  }
  Change(state_, kRung, kIdle);
}

std::span<std::byte> Ring::Writable() const {
  const uint64_t written = counters_->written;
  const size_t at = written % capacity();
  return bytes_.subspan(at, std::min(capacity() - at, capacity() - (written - counters_->read)));
}

std::span<const std::byte> Ring::Readable() const {
  const uint64_t read = counters_->read;
  const size_t at = read % capacity();
  return bytes_.subspan(at, std::min(capacity() - at, counters_->written - read));
}

void Ring::Commit(size_t bytes) const { counters_->written += WholeLines(bytes); }

void Ring::Release(size_t bytes) const { counters_->read += WholeLines(bytes); }

}  // namespace lockstep
