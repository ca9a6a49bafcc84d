#include "common/job/model_size.h"

#include <algorithm>

namespace lockstep {
namespace {

TransformerSize LlamaSize(const v1::LlamaConfig& config) {
  TransformerSize size;
  size.vocabulary = config.vocab_size();
  size.hidden = config.hidden_size();
  size.intermediate = config.intermediate_size();
  size.layers = config.num_hidden_layers();
  size.heads = config.num_attention_heads();
  size.kv_heads = config.num_key_value_heads();
  size.head_dim = config.head_dim();
  size.mlp_matrices = 3;
  size.experts = config.num_local_experts();
  if (size.experts > 0) size.active_mlps = config.num_experts_per_tok();
  size.tied = config.tie_word_embeddings();
  return size;
}

TransformerSize Gpt2Size(const v1::Gpt2Config& config) {
  TransformerSize size;
  size.vocabulary = config.vocab_size();
  size.hidden = config.n_embd();
  size.intermediate = config.n_inner();
  size.layers = config.n_layer();
  size.heads = size.kv_heads = config.n_head();
  size.head_dim = size.hidden / size.heads;
  size.learned_positions = config.n_positions();
  size.tied = config.tie_word_embeddings();
  size.residual_dropout = config.resid_pdrop() > 0;
  return size;
}

TransformerSize BertSize(const v1::BertConfig& config) {
  TransformerSize size;
  size.vocabulary = config.vocab_size();
  size.hidden = config.hidden_size();
  size.intermediate = config.intermediate_size();
  size.layers = config.num_hidden_layers();
  size.heads = size.kv_heads = config.num_attention_heads();
  size.head_dim = size.hidden / size.heads;
  size.learned_positions = 1.0 * config.max_position_embeddings() + config.type_vocab_size();
  size.tied = config.tie_word_embeddings();
  size.causal = false;
  size.head_transform = true;
  size.residual_dropout = config.hidden_dropout_prob() > 0;
  return size;
}

}  // namespace

double TransformerSize::parameters() const {
  const double layer = attention() + std::max(1.0, experts) * mlp() + experts * hidden;
  return (tied ? 1 : 2) * table() + learned_positions * hidden + layers * layer +
         (head_transform ? hidden * hidden : 0);
}

double TransformerSize::ScoreProducts(int sequence_length) const {
  return heads * head_dim * sequence_length * (causal ? 1 : 2);
}

double TransformerSize::LayerProducts(int sequence_length) const {
  return attention() + ScoreProducts(sequence_length) + active_mlps * mlp();
}

std::optional<TransformerSize> SizeOf(const v1::ModelSpec& model) {
  if (model.has_llama()) return LlamaSize(model.llama());
  if (model.has_gpt2()) return Gpt2Size(model.gpt2());
  if (model.has_bert()) return BertSize(model.bert());
  return std::nullopt;
}

int OptimizerSlots(const v1::OptimizerSpec& optimizer) {
  if (optimizer.name() == "adamw") return 2;
  return optimizer.momentum() != 0 ? 1 : 0;
}

double TrainingFlopsPerToken(const v1::JobSpec& job) {
  const std::optional<TransformerSize> size = SizeOf(job.model());
  if (!size) return 0;
  const double head = size->table() + (size->head_transform ? size->hidden * size->hidden : 0);
  // Two operations for a multiply-add, and two products backwards for each one forwards.
  return 6 * (size->layers * size->LayerProducts(job.data().sequence_length()) + head);
}

}  // namespace lockstep
