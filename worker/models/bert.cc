#include "worker/models/transformers.h"
#include "worker/nn/embedding.h"

namespace lockstep {
namespace {

Layer BuildEmbeddings(const BuildContext& build, const v1::BertConfig& config,
                      const std::string& table, std::optional<int64_t> padding) {
  const std::string prefix = "bert.embeddings.";
  const int64_t hidden = config.hidden_size();
  const double stddev = config.initializer_range();
  const VocabularyParallelEmbedding words(build, table, config.vocab_size(), hidden, stddev,
                                          padding);
  const PositionEmbedding positions(build, prefix + "position_embeddings",
                                    config.max_position_embeddings(), hidden, stddev);
  const Parameter& types = build.Replicated(prefix + "token_type_embeddings.weight",
                                            {config.type_vocab_size(), hidden}, {.stddev = stddev});
  const Norm norm = Norm::LayerNorm(build, prefix + "LayerNorm", hidden, config.layer_norm_eps());
  return [=, &types, tp = build.tp](Context& context, const at::Tensor& tokens) {
    // A sample is one segment, so every token is of type 0.
    const at::Tensor sum = AddBias(words(context, tokens), types) + positions(context);
    return context.Dropout(norm(context, sum), config.hidden_dropout_prob(), tp);
  };
}

BlockDefinition BertLayer(const v1::BertConfig& config, const ModelSettings& settings, int index) {
  const std::string prefix = "bert.encoder.layer." + std::to_string(index) + ".";
  const int64_t hidden = config.hidden_size();
  const int64_t intermediate = config.intermediate_size();
  const LinearOptions linear = {.bias = true, .stddev = config.initializer_range()};
  const std::string self = prefix + "attention.self.";
  const SelfAttention::Options attention = {
      .input_names = {self + "query", self + "key", self + "value"},
      .output_name = prefix + "attention.output.dense",
      .hidden = hidden,
      .heads = config.num_attention_heads(),
      .causal = false,
      .dropout = config.attention_probs_dropout_prob(),
      .input = linear};
  const double cost = AttentionCost(attention, settings.sequence_length) +
                      2.0 * config.hidden_size() * config.intermediate_size();
  return LayerBlock(settings, hidden, cost, [=](const BuildContext& build) {
    const double eps = config.layer_norm_eps();
    return TransformerLayer{
        .tp = build.tp,
        .attention_norm =
            Norm::LayerNorm(build, prefix + "attention.output.LayerNorm", hidden, eps),
        .attention = {build, attention},
        .mlp_norm = Norm::LayerNorm(build, prefix + "output.LayerNorm", hidden, eps),
        .mlp = Mlp{.up = {build, hidden, {{prefix + "intermediate.dense", intermediate}}, linear},
                   .activation = Activation::kGelu,
                   .down = {build, prefix + "output.dense", intermediate, hidden, linear}},
        .norm_first = false,
        .residual_dropout = config.hidden_dropout_prob()};
  });
}

Layer BuildTransform(const BuildContext& build, const v1::BertConfig& config) {
  const std::string prefix = "cls.predictions.transform.";
  const int64_t hidden = config.hidden_size();
  const ReplicatedLinear dense(build, prefix + "dense", hidden, hidden,
                               {.bias = true, .stddev = config.initializer_range()});
  const Norm norm = Norm::LayerNorm(build, prefix + "LayerNorm", hidden, config.layer_norm_eps());
  return
      [=](Context& context, const at::Tensor& x) { return norm(context, Gelu(dense(context, x))); };
}

}  // namespace

ModelDescription DescribeBert(const v1::BertConfig& config, const ModelSettings& settings,
                              std::optional<int64_t> padding) {
  const std::string table = "bert.embeddings.word_embeddings";
  return ChainModel(
      EmbeddingBlock(settings, config.hidden_size(), table,
                     [=](const BuildContext& build) {
                       return BuildEmbeddings(build, config, table, padding);
                     }),
      config.num_hidden_layers(), [&](int index) { return BertLayer(config, settings, index); },
      HeadBlock(
          settings,
          {.hidden = config.hidden_size(),
           .table = config.tie_word_embeddings() ? table : "cls.predictions.decoder",
           .stddev = config.initializer_range(),
           .bias = "cls.predictions.bias",
           .transform = [=](const BuildContext& build) { return BuildTransform(build, config); }}));
}

}  // namespace lockstep
