#include "common/base/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <tuple>

#include "absl/strings/str_format.h"
#include "common/base/log.h"

namespace lockstep {
namespace {

constexpr auto kTerminalInterval = std::chrono::milliseconds(100);
constexpr auto kLogInterval = std::chrono::seconds(10);
constexpr int kBarWidth = 20;

std::string Size(double bytes) {
  if (bytes >= 1e9) return absl::StrFormat("%.2f GB", bytes / 1e9);
  if (bytes >= 1e6) return absl::StrFormat("%.1f MB", bytes / 1e6);
  return absl::StrFormat("%.0f kB", bytes / 1e3);
}

size_t Columns(int fd) {
  winsize size{};
  return ioctl(fd, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

void Write(int fd, std::string_view text) { std::ignore = write(fd, text.data(), text.size()); }

}  // namespace

ProgressBar::ProgressBar(std::string_view label, int64_t total, int fd)
    : label_(Printable(label, 200)), total_(total), fd_(fd), terminal_(isatty(fd) == 1) {}

ProgressBar::~ProgressBar() {
  if (!drawn_) return;
  Draw(Clock::now());
  if (terminal_) Write(fd_, "\n");
}

void ProgressBar::Add(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  done_ += bytes;
  Update();
}

void ProgressBar::Set(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  done_ = bytes;
  Update();
}

void ProgressBar::Update() {
  const Clock::time_point now = Clock::now();
  if (fd_ >= 0 && now - last_drawn_ >= (terminal_ ? kTerminalInterval : kLogInterval)) Draw(now);
}

void ProgressBar::Draw(Clock::time_point now) {
  last_drawn_ = now;
  drawn_ = true;
  const double rate = done_ / std::chrono::duration<double>(now - start_).count();
  std::string figures = absl::StrFormat(" %s, %s/s", Size(done_), Size(rate));
  if (total_ > 0) {
    const double share = std::clamp(static_cast<double>(done_) / total_, 0.0, 1.0);
    std::string bar(static_cast<size_t>(share * kBarWidth), '#');
    bar.resize(kBarWidth, '.');
    figures = absl::StrFormat("%s %d%% of %s, %s/s", terminal_ ? " [" + bar + "]" : "",
                              static_cast<int>(share * 100), Size(total_), Size(rate));
  }
  if (!terminal_) return Write(fd_, label_ + ":" + figures + "\n");

  // A line that wraps cannot be redrawn, so the label loses its start.
  const size_t columns = Columns(fd_) - 1;
  figures.resize(std::min(figures.size(), columns));
  size_t skip = label_.size() - std::min(label_.size(), columns - figures.size());
  while (skip < label_.size() && (label_[skip] & 0xc0) == 0x80) ++skip;
  Write(fd_, "\r" + label_.substr(skip) + figures + "\x1b[K");
}

}  // namespace lockstep
