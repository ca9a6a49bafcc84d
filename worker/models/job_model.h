// The model that a job asks for.
#pragma once

#include "absl/status/statusor.h"
#include "lockstep/v1/job.pb.h"
#include "worker/models/registry.h"
#include "worker/pipeline/model_graph.h"

namespace lockstep {

// The dtype of its weights and activations.
at::ScalarType ComputeType(const v1::JobSpec& job);

// `job` is resolved, and `model.pretrained`, if any, is a folder, whose config.json gives the
// padding token. Besides that, only a `model.graph` can fail, and the error lists its problems by
// block.
absl::StatusOr<ModelGraph> JobModel(const v1::JobSpec& job, const BlockRegistry& registry);

// The same model, with logits: [batch, length, vocabulary] for its result. It ignores `targets`
// and reads no file. Fails for a graph whose loss is not the output of a head.
absl::StatusOr<ModelGraph> PredictingModel(const v1::JobSpec& job, const BlockRegistry& registry);

}  // namespace lockstep
