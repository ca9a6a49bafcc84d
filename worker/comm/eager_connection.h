// NCCL connects a group, and each pair that sends, at its first operation. Left to that, it would
// wait for a peer that still downloads or loads, and ask for its buffers when the GPU is full.
#pragma once

#include <span>

#include "worker/comm/fabric.h"

namespace lockstep {

// Runs a first operation in every group of the mesh, and in both directions between the pipeline
// ranks that are one of `distances` apart. Every rank of a joined fabric makes the same call.
void ConnectEagerly(Fabric& fabric, std::span<const int> distances);

}  // namespace lockstep
