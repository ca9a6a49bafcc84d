// A copy of a rank's state in host memory, laid out as its shard's data.
#pragma once

#include <c10/core/Event.h>

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "common/checkpoint/shard.h"
#include "worker/checkpoint/state_entry.h"

namespace lockstep {

// Reuses its memory from one snapshot to the next. Its calls throw what torch throws.
class Snapshot {
 public:
  // Copies from a device are only started, on a side stream.
  void Take(std::span<const StateEntry> entries, const ShardPlan& plan);
  // Makes each device's current stream wait for those copies, and not the host.
  void BlockStreams() const;

  // Waits for those copies, and gives the data in segments as WriteShard takes them.
  std::vector<std::string_view> Await();

 private:
  void Reserve(int64_t size, bool pinned);
  void Copy(const at::Tensor& tensor, Range bytes);

  // Torch rounds pinned allocations up to a power of two, so one buffer could waste half its size.
  std::vector<at::Tensor> slabs_;
  int64_t size_ = 0;
  bool pinned_ = false;
  std::vector<c10::Event> copied_;  // One for each device.
};

}  // namespace lockstep
