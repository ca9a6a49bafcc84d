// The tensors of a built-in model, as Lockstep holds them and as Hugging Face stores them.
#pragma once

#include <string>
#include <vector>

#include "common/topology/shard_spec.h"
#include "lockstep/v1/job.pb.h"

namespace lockstep {

struct ModelTensor {
  // The parameter. A checkpoint has it as `model/NAME`, and perhaps as `master/NAME`.
  std::string name;
  Shape shape;
  // In the files of transformers, which store the transpose of GPT-2's linear weights.
  std::string stored_name = name;
  bool transposed = false;

  Shape stored_shape() const { return transposed ? Shape{shape[1], shape[0]} : shape; }
};

// What a Hugging Face folder holds for a resolved model; nothing for a graph. Each is one whole
// parameter. A tied head has no entry, and an untied BERT stores its output bias under two names.
std::vector<ModelTensor> ModelTensors(const v1::ModelSpec& model);

}  // namespace lockstep
