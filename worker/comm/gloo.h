// Groups of CPU ranks over TCP.
#pragma once

#include "worker/comm/backend.h"

namespace lockstep {

// Connects `size` ranks that share `store`. This one listens on `address`.
std::unique_ptr<Communicator> ConnectGloo(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                          int size, const std::string& address);

}  // namespace lockstep
