// Groups of CPU ranks of one host, over shared memory.
//
// Sums are taken in the order of the ranks, so they are the same on every rank and in every run.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "worker/comm/communicator.h"
#include "worker/comm/shared/segment.h"

namespace lockstep {

// All ranks call this together, and all fail alike, as in ShareSegment. A wait fails when nothing
// has moved for `timeout`.
absl::StatusOr<std::unique_ptr<Communicator>> ConnectSharedMemory(
    const TextExchange& exchange, int rank, int size, const std::string& place,
    std::chrono::milliseconds timeout);

}  // namespace lockstep
