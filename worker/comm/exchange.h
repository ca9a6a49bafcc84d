// Exchanges whose results or sizes the host must read. They wait for the device, so they belong
// outside a step.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "worker/comm/communicator.h"

namespace lockstep {

// Every rank's text, in rank order.
std::vector<std::string> AllGatherText(Communicator& group, c10::Device device,
                                       const std::string& text);

// Whether each flag is set on any rank. All ranks give equally many.
std::vector<bool> OnAnyRank(Communicator& group, c10::Device device, std::vector<bool> flags);

using KeyedTensors = std::map<std::string, at::Tensor>;

// Gives every rank the tensors, of any shapes, that the group's source rank has under `keys`. The
// other ranks' `tensors` are not read. If one is missing or not of `dtype`, all ranks throw
// std::invalid_argument.
KeyedTensors BroadcastKeyed(Communicator& group, c10::Device device,
                            const std::vector<std::string>& keys, const KeyedTensors& tensors,
                            at::ScalarType dtype);

}  // namespace lockstep
