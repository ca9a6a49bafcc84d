#include <algorithm>
#include <numbers>

#include "worker/models/transformers.h"
#include "worker/nn/embedding.h"
#include "worker/nn/experts.h"

namespace lockstep {
namespace {

std::vector<double> ScaledFrequencies(const v1::LlamaConfig& config) {
  std::vector<double> frequencies = RotaryFrequencies(config.head_dim(), config.rope_theta());
  if (!config.has_rope_scaling()) return frequencies;
  const v1::RopeScaling& scaling = config.rope_scaling();
  for (double& frequency : frequencies) {
    // Llama 3 leaves alone the pairs that turned many times within the original context.
    double kept = 0;
    if (scaling.rope_type() == "llama3") {
      const double turns =
          scaling.original_max_position_embeddings() * frequency / (2 * std::numbers::pi);
      const double low = scaling.low_freq_factor();
      kept = std::clamp((turns - low) / (scaling.high_freq_factor() - low), 0.0, 1.0);
    }
    frequency *= kept + (1 - kept) / scaling.factor();
  }
  return frequencies;
}

Layer BuildMlp(const BuildContext& build, const v1::LlamaConfig& config, const std::string& layer) {
  const int64_t hidden = config.hidden_size();
  const int64_t intermediate = config.intermediate_size();
  if (config.num_local_experts() > 0) {
    return MixtureOfExperts(
        build, layer + ".block_sparse_moe",
        {.hidden = hidden,
         .intermediate = intermediate,
         .experts = config.num_local_experts(),
         .top_k = config.num_experts_per_tok(),
         // The objective has the mean over the layers.
         .balance_weight = config.router_aux_loss_coef() / config.num_hidden_layers(),
         .stddev = config.initializer_range()});
  }
  const LinearOptions linear = {.bias = config.mlp_bias(), .stddev = config.initializer_range()};
  const std::string name = layer + ".mlp";
  return Mlp{.up = {build,
                    hidden,
                    {{name + ".gate_proj", intermediate}, {name + ".up_proj", intermediate}},
                    linear},
             .activation = Activation::kSwiGlu,
             .down = {build, name + ".down_proj", intermediate, hidden, linear}};
}

}  // namespace

BlockDefinition LlamaLayer(const v1::LlamaConfig& config, const ModelSettings& settings,
                           const std::string& name) {
  const int64_t hidden = config.hidden_size();
  const std::string prefix = name + ".self_attn.";
  const SelfAttention::Options attention = {
      .input_names = {prefix + "q_proj", prefix + "k_proj", prefix + "v_proj"},
      .output_name = prefix + "o_proj",
      .hidden = hidden,
      .heads = config.num_attention_heads(),
      .kv_heads = config.num_key_value_heads(),
      .head_dim = config.head_dim(),
      .dropout = config.attention_dropout(),
      .rotary_positions = settings.sequence_length,
      .input = {.bias = config.attention_bias() || config.qkv_bias(),
                .stddev = config.initializer_range()},
      .output = {.bias = config.attention_bias(), .stddev = config.initializer_range()},
      .rotary_frequencies = ScaledFrequencies(config)};
  const int active_mlps = config.num_local_experts() > 0 ? config.num_experts_per_tok() : 1;
  const double cost = AttentionCost(attention, settings.sequence_length) +
                      3.0 * active_mlps * config.hidden_size() * config.intermediate_size();
  return LayerBlock(settings, hidden, cost, [=](const BuildContext& build) {
    const double eps = config.rms_norm_eps();
    return TransformerLayer{
        .tp = build.tp,
        .attention_norm = Norm::RmsNorm(build, name + ".input_layernorm", hidden, eps),
        .attention = {build, attention},
        .mlp_norm = Norm::RmsNorm(build, name + ".post_attention_layernorm", hidden, eps),
        .mlp = BuildMlp(build, config, name)};
  });
}

ModelDescription DescribeLlama(const v1::LlamaConfig& config, const ModelSettings& settings,
                               std::optional<int64_t> padding) {
  const int64_t hidden = config.hidden_size();
  const double stddev = config.initializer_range();
  const std::string table = "model.embed_tokens";
  const auto embedding = [=](const BuildContext& build) {
    return VocabularyParallelEmbedding(build, table, settings.vocabulary, hidden, stddev, padding);
  };
  const auto layer = [&](int index) {
    return LlamaLayer(config, settings, "model.layers." + std::to_string(index));
  };
  const auto final_norm = [=](const BuildContext& build) {
    return Norm::RmsNorm(build, "model.norm", hidden, config.rms_norm_eps());
  };
  return ChainModel(EmbeddingBlock(settings, hidden, table, embedding), config.num_hidden_layers(),
                    layer,
                    HeadBlock(settings, {.hidden = hidden,
                                         .table = config.tie_word_embeddings() ? table : "lm_head",
                                         .stddev = stddev,
                                         .transform = final_norm}));
}

}  // namespace lockstep
