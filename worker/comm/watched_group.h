// A group whose waits show in a timeline.
#pragma once

#include <memory>
#include <vector>

#include "worker/comm/communicator.h"
#include "worker/comm/timeline.h"

namespace lockstep {

// Forwards to `group`, whose members are `ranks` in the job. Both references must outlive it.
std::unique_ptr<Communicator> WatchGroup(Communicator& group, std::vector<int> ranks,
                                         Timeline& timeline);

}  // namespace lockstep
