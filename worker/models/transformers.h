// The built-in models. Configs have their defaults filled in, and parameters are named as Hugging
// Face names them, but every linear weight is [outputs, inputs], GPT-2's too.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "lockstep/v1/job.pb.h"
#include "worker/models/language_model.h"

namespace lockstep {

// `padding` is the token whose embedding gets no gradient from being looked up.
ModelDescription DescribeLlama(const v1::LlamaConfig& config, const ModelSettings& settings,
                               std::optional<int64_t> padding);
ModelDescription DescribeGpt2(const v1::Gpt2Config& config, const ModelSettings& settings);
ModelDescription DescribeBert(const v1::BertConfig& config, const ModelSettings& settings,
                              std::optional<int64_t> padding);

// One decoder layer, whose parameters' names start with `name`.
BlockDefinition LlamaLayer(const v1::LlamaConfig& config, const ModelSettings& settings,
                           const std::string& name);

}  // namespace lockstep
