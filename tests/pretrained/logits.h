// A pretrained model's logits, computed by the ranks of a layout.
#pragma once

#include <cstdint>
#include <vector>

#include "lockstep/v1/job.pb.h"

namespace lockstep {

// `job` is resolved, has local files, and a microbatch for each sequence. `tokens` are its global
// batch, row-major, and so is the result: [batch, length, vocabulary].
std::vector<float> ParallelLogits(const v1::JobSpec& job, const std::vector<int64_t>& tokens);

}  // namespace lockstep
