#include <cmath>

#include "worker/models/transformers.h"
#include "worker/nn/embedding.h"

namespace lockstep {
namespace {

BlockDefinition Gpt2Layer(const v1::Gpt2Config& config, const ModelSettings& settings, int index) {
  const std::string name = "transformer.h." + std::to_string(index);
  const int64_t hidden = config.n_embd();
  const LinearOptions inward = {.bias = true, .stddev = config.initializer_range()};
  // GPT-2 starts each residual branch smaller the more of them there are.
  const LinearOptions outward = {.bias = true,
                                 .stddev = inward.stddev / std::sqrt(2.0 * config.n_layer())};
  const SelfAttention::Options attention = {.input_names = {name + ".attn.c_attn"},
                                            .output_name = name + ".attn.c_proj",
                                            .hidden = hidden,
                                            .heads = config.n_head(),
                                            .dropout = config.attn_pdrop(),
                                            .input = inward,
                                            .output = outward};
  const double cost =
      AttentionCost(attention, settings.sequence_length) + 2.0 * config.n_embd() * config.n_inner();
  return LayerBlock(settings, hidden, cost, [=](const BuildContext& build) {
    const double eps = config.layer_norm_epsilon();
    return TransformerLayer{
        .tp = build.tp,
        .attention_norm = Norm::LayerNorm(build, name + ".ln_1", hidden, eps),
        .attention = {build, attention},
        .mlp_norm = Norm::LayerNorm(build, name + ".ln_2", hidden, eps),
        .mlp = Mlp{.up = {build, hidden, {{name + ".mlp.c_fc", config.n_inner()}}, inward},
                   .activation = Activation::kGeluTanh,
                   .down = {build, name + ".mlp.c_proj", config.n_inner(), hidden, outward}},
        .residual_dropout = config.resid_pdrop()};
  });
}

}  // namespace

ModelDescription DescribeGpt2(const v1::Gpt2Config& config, const ModelSettings& settings) {
  const int64_t hidden = config.n_embd();
  const double stddev = config.initializer_range();
  const std::string table = "transformer.wte";
  const auto embedding = [=](const BuildContext& build) {
    const VocabularyParallelEmbedding words(build, table, settings.vocabulary, hidden, stddev);
    const PositionEmbedding positions(build, "transformer.wpe", config.n_positions(), hidden,
                                      stddev);
    return [=, tp = build.tp](Context& context, const at::Tensor& tokens) {
      return context.Dropout(words(context, tokens) + positions(context), config.embd_pdrop(), tp);
    };
  };
  const auto final_norm = [=](const BuildContext& build) {
    return Norm::LayerNorm(build, "transformer.ln_f", hidden, config.layer_norm_epsilon());
  };
  return ChainModel(
      EmbeddingBlock(settings, hidden, table, embedding), config.n_layer(),
      [&](int index) { return Gpt2Layer(config, settings, index); },
      HeadBlock(settings, {.hidden = hidden,
                           .table = config.tie_word_embeddings() ? table : "lm_head",
                           .stddev = stddev,
                           .transform = final_norm}));
}

}  // namespace lockstep
