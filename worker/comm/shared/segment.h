// Memory that the ranks of a group share. It has no name in any file system, so the kernel frees it
// with the last process that maps it, however that ends.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace lockstep {

// Gives every rank's text, in rank order, before a group exists.
using TextExchange = std::function<std::vector<std::string>(const std::string& mine)>;

// Unmaps itself.
using Segment = std::shared_ptr<std::byte>;

// All ranks call this together, and get the same zeroed bytes, whose pages are allocated when first
// touched. Or all get the same error: NOT_FOUND if they differ in host, network namespace, user or
// `place`, and otherwise what the system refused to whom.
absl::StatusOr<Segment> ShareSegment(const TextExchange& exchange, int rank, size_t bytes,
                                     const std::string& place);

}  // namespace lockstep
