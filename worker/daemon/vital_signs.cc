#include "worker/daemon/vital_signs.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "common/base/log.h"

namespace lockstep {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kMaxOperationBytes = 200;

}  // namespace

absl::StatusOr<std::shared_ptr<VitalSigns>> VitalSigns::Map(int file) {
  void* memory = MAP_FAILED;
  if (ftruncate(file, sizeof(VitalSigns)) == 0) {
    memory = mmap(nullptr, sizeof(VitalSigns), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  }
  if (memory == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot share memory with an engine");
  return std::shared_ptr<VitalSigns>(static_cast<VitalSigns*>(memory),
                                     [](void* mapped) { munmap(mapped, sizeof(VitalSigns)); });
}

void VitalSigns::WriteSample(std::optional<v1::Activity> activity) {
  ++samples_;
  if (activity) activity->set_operation(Printable(activity->operation(), kMaxOperationBytes));
  if (in_use_.test_and_set()) return;
  sampled_ = Clock::now();
  const bool written =
      activity && activity->SerializeToArray(activity_.data(), static_cast<int>(activity_.size()));
  size_ = written ? activity->ByteSizeLong() : 0;
  in_use_.clear();
}

std::optional<v1::Activity> VitalSigns::ReadSample() {
  if (in_use_.test_and_set()) return std::nullopt;
  const auto bytes = activity_;
  // A stray write of the engine's can put anything here.
  const int size = static_cast<int>(std::min(size_, bytes.size()));
  const std::chrono::duration<double> age = Clock::now() - sampled_;
  in_use_.clear();
  v1::Activity activity;
  if (size == 0 || !activity.ParseFromArray(bytes.data(), size)) return std::nullopt;
  activity.set_seconds(activity.seconds() + age.count());
  return activity;
}

}  // namespace lockstep
