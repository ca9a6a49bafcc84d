#include "worker/daemon/engine_process.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "worker/daemon/stack_dump.h"

namespace lockstep {
namespace {

// A busy machine holds a thread up for less than this.
constexpr absl::Duration kLeastStillness = absl::Seconds(1);
constexpr absl::Duration kStackTimeout = absl::Seconds(2);
constexpr size_t kMaxStackBytes = 16 << 10;
constexpr int kSignalBase = 128;

}  // namespace

absl::StatusOr<std::unique_ptr<EngineProcess>> EngineProcess::Start(Standby& standby,
                                                                    Listener listener) {
  std::array<int, 2> ends = {-1, -1};
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data());
  Descriptor socket(ends[0]);
  EngineFiles files = {.stack = Descriptor(memfd_create("lockstep-stack", MFD_CLOEXEC)),
                       .vital_signs = Descriptor(memfd_create("lockstep-signs", MFD_CLOEXEC)),
                       .socket = Descriptor(ends[1])};
  if (std::min({files.stack.get(), files.vital_signs.get(), files.socket.get()}) < 0) {
    return absl::ErrnoToStatus(errno, "cannot make an engine's files");
  }
  ASSIGN_OR_RETURN(std::shared_ptr<VitalSigns> signs, VitalSigns::Map(files.vital_signs.get()));
  ASSIGN_OR_RETURN(std::unique_ptr<Subprocess> process, standby.StartEngine(files));
  return std::unique_ptr<EngineProcess>(new EngineProcess(std::move(process), std::move(socket),
                                                          std::move(files.stack), std::move(signs),
                                                          std::move(listener)));
}

EngineProcess::EngineProcess(std::unique_ptr<Subprocess> process, Descriptor socket,
                             Descriptor stack, std::shared_ptr<VitalSigns> signs, Listener listener)
    : process_(std::move(process)),
      socket_(std::move(socket)),
      stack_(std::move(stack)),
      signs_(std::move(signs)),
      reader_([this, listener = std::move(listener)] {
        for (v1::EngineReport report; socket_.Receive(report);) listener(report);
        listener({});
      }),
      writer_([this](const std::stop_token& stop) { Write(stop); }) {}

void EngineProcess::Send(v1::EngineOrder order) {
  const std::scoped_lock lock(mutex_);
  if (order.has_start()) {
    // Nothing of the last attempt may show in this one.
    signs_->WriteSample(std::nullopt);
    activity_.reset();
    beats_ = samples_ = {};
  }
  if (order.has_grant() && !outbox_.empty() && outbox_.back().has_grant()) outbox_.pop_back();
  outbox_.push_back(std::move(order));
  queued_.notify_one();
}

void EngineProcess::Write(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (queued_.wait(lock, stop, [this] { return !outbox_.empty(); })) {
    const v1::EngineOrder order = std::move(outbox_.front());
    outbox_.pop_front();
    lock.unlock();
    socket_.Send(order);
    lock.lock();
  }
}

void EngineProcess::Stillness::Tick(uint64_t now, absl::Duration interval) {
  time = std::exchange(count, now) == now ? time + interval : absl::ZeroDuration();
}

void EngineProcess::Tick(absl::Duration interval) {
  const std::scoped_lock lock(mutex_);
  beats_.Tick(signs_->beats(), interval);
  samples_.Tick(signs_->samples(), interval);
}

void EngineProcess::Observe(v1::AttemptReport& report) {
  const std::scoped_lock lock(mutex_);
  if (std::optional<v1::Activity> sample = signs_->ReadSample()) activity_ = std::move(sample);
  if (activity_) *report.mutable_activity() = *activity_;
  if (beats_.time >= kLeastStillness) {
    report.mutable_activity()->set_frozen_seconds(absl::ToDoubleSeconds(beats_.time));
  }
  report.set_driver_blocked(samples_.time - beats_.time >= kLeastStillness);
}

std::optional<std::string> EngineProcess::AwaitEnd(absl::Duration timeout) {
  const std::optional<int> status = process_->Wait(timeout);
  if (!status) return std::nullopt;
  const char* name = *status > kSignalBase ? sigabbrev_np(*status - kSignalBase) : nullptr;
  if (name == nullptr) return absl::StrCat("exited with status ", *status);
  return absl::StrCat("died of signal ", *status - kSignalBase, " (SIG", name, ")");
}

std::string EngineProcess::Stack() const {
  std::string text(kMaxStackBytes, '\0');
  text.resize(std::max<ssize_t>(0, pread(stack_.get(), text.data(), text.size(), 0)));
  return text;
}

void EngineProcess::DumpStack() {
  if (AwaitEnd(absl::ZeroDuration())) return;
  RequestStackDump(pid());
  AwaitEnd(kStackTimeout);
}

void EngineProcess::Kill() {
  process_->Signal(SIGKILL);
  HangUp();
  reader_ = {};
  writer_ = {};
}

}  // namespace lockstep
