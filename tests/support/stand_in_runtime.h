// The stand-in accelerator's memory and queue, for its operators and its groups.
#pragma once

#include <string>

#include "ATen/core/Tensor.h"

namespace lockstep::stand_in {

c10::Allocator* DeviceAllocator();

// A CPU tensor over the same memory. Of a CPU tensor, itself.
at::Tensor OnHost(const at::Tensor& tensor);

bool IsPinned(const at::Tensor& tensor);

// The host waits until the device has done all that is queued.
void Stall(c10::Device device, std::string cause);

// `to` is pinned.
void QueueRead(const at::Tensor& to, const at::Tensor& from);

}  // namespace lockstep::stand_in
