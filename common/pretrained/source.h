// Where the files of `model.pretrained` are on this machine.
#pragma once

#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "common/hub/hub.h"
#include "lockstep/v1/job.pb.h"

namespace lockstep {

struct PretrainedFiles {
  HubSettings hub;
  // The caller reads the config, even if it wants no weights.
  bool config = false;
  // Besides the config and the tokenizer.
  bool weights = false;
  // Optional: ends a download.
  std::function<bool()> cancelled;
};

// An absolute path is the folder itself, and has no commit. A hub name is looked up at
// `model.revision`, and downloaded if need be. Errors leave it to the caller to name the field.
absl::StatusOr<HubSnapshot> PretrainedFolder(const v1::ModelSpec& model,
                                             const PretrainedFiles& files);

// Whether a model's tokens are bytes: its folder has no tokenizer.json, and it has no more than
// 256.
bool ReadsBytes(const std::string& folder, int vocabulary);

// The job with a folder of this machine in place of a hub name, in `data.tokenizer` and, if the
// config or the weights are wanted, in `model.pretrained`. It touches nothing that it does not
// need.
absl::StatusOr<v1::JobSpec> WithLocalFiles(v1::JobSpec job, const PretrainedFiles& files);

}  // namespace lockstep
