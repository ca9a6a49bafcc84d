// The memory in which an engine shows its daemon that it lives, and what it is doing. Neither waits
// for the other, so the daemon can read it whatever has become of the engine.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "lockstep/v1/cluster.pb.h"

namespace lockstep {

class VitalSigns {
 public:
  // `file` is empty, or else mapped by the other process.
  static absl::StatusOr<std::shared_ptr<VitalSigns>> Map(int file);

  // Counted by a thread that does nothing else, so only a frozen process stops it.
  void Beat() { ++beats_; }
  uint64_t beats() const { return beats_; }

  // Taking a sample asks the device, so these also stop while its driver is blocked.
  void WriteSample(std::optional<v1::Activity> activity);
  uint64_t samples() const { return samples_; }
  // The last sample, with its `seconds` as of now. None also while the next is being written.
  std::optional<v1::Activity> ReadSample();

 private:
  std::atomic<uint64_t> beats_;
  std::atomic<uint64_t> samples_;
  std::atomic_flag in_use_;  // Guards the rest. Whoever finds it set does without.
  std::chrono::steady_clock::time_point sampled_;
  size_t size_;
  std::array<char, 512> activity_;
};

}  // namespace lockstep
