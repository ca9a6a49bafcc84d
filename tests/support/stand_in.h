// An accelerator made of host memory, on which a GPU's mistakes fail without a GPU.
//
// It computes with the reference kernels on the CPU, but as a libtorch device of its own:
// - An operation on tensors of two devices throws.
// - Its pointers cannot be dereferenced, and new memory is NaN.
// - An asynchronous copy to the host arrives only when the host waits for it.
// - It notes whatever would make the host wait for a GPU.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "worker/comm/backend.h"

namespace lockstep {

// One of eight. Each rank needs its own, because waits are noted by device.
c10::Device StandInDevice(int index);

// For RankOptions::adapt. Its groups take only that device's tensors.
std::unique_ptr<Backend> OnStandIn(std::unique_ptr<Backend> cpu, int index);

struct HostWaits {
  // Operations that would drain a GPU's queue: reads, and copies that are not asynchronous.
  std::vector<std::string> stalls;
  int deferred_reads = 0;  // Asynchronous copies to pinned memory.
  int events = 0;          // Waits for an event that had not been reached.
};

// Since the last call for this device.
HostWaits TakeHostWaits(c10::Device device);

}  // namespace lockstep
