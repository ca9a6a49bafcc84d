// The files of an export other than its weights: config.json and the tokenizer's.
#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "common/export/precision.h"
#include "lockstep/v1/job.pb.h"

namespace lockstep {

// The text of each file, by its name. `tokenizer` is what Tokenizer::Load takes, or empty for none.
absl::StatusOr<std::map<std::string, std::string>> DescribeModel(const v1::JobSpec& job,
                                                                 const Precision& precision,
                                                                 const std::string& tokenizer);

}  // namespace lockstep
