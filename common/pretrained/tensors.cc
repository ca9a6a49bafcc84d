#include "common/pretrained/tensors.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace lockstep {
namespace {

class Table {
 public:
  void Add(std::string name, Shape shape) {
    tensors_.push_back({std::move(name), std::move(shape)});
  }

  void Linear(const std::string& name, int64_t inputs, int64_t outputs, bool bias) {
    Add(name + ".weight", {outputs, inputs});
    if (bias) Add(name + ".bias", {outputs});
  }

  // GPT-2's linear layer.
  void Conv1d(const std::string& name, int64_t inputs, int64_t outputs) {
    tensors_.push_back({.name = name + ".weight", .shape = {outputs, inputs}, .transposed = true});
    Add(name + ".bias", {outputs});
  }

  void LayerNorm(const std::string& name, int64_t features) {
    Add(name + ".weight", {features});
    Add(name + ".bias", {features});
  }

  void Renamed(std::string name, Shape shape, std::string stored_name) {
    tensors_.push_back({std::move(name), std::move(shape), std::move(stored_name)});
  }

  std::vector<ModelTensor> Take() { return std::move(tensors_); }

 private:
  std::vector<ModelTensor> tensors_;
};

void AddLlamaMlp(const v1::LlamaConfig& config, const std::string& layer, Table& table) {
  const int64_t hidden = config.hidden_size();
  const int64_t inner = config.intermediate_size();
  if (config.num_local_experts() == 0) {
    table.Linear(layer + "mlp.gate_proj", hidden, inner, config.mlp_bias());
    table.Linear(layer + "mlp.up_proj", hidden, inner, config.mlp_bias());
    table.Linear(layer + "mlp.down_proj", inner, hidden, config.mlp_bias());
    return;
  }
  table.Add(layer + "block_sparse_moe.gate.weight", {config.num_local_experts(), hidden});
  for (int i = 0; i < config.num_local_experts(); ++i) {
    const std::string expert = absl::StrCat(layer, "block_sparse_moe.experts.", i, ".");
    table.Add(expert + "w1.weight", {inner, hidden});
    table.Add(expert + "w2.weight", {hidden, inner});
    table.Add(expert + "w3.weight", {inner, hidden});
  }
}

void AddLlama(const v1::LlamaConfig& config, Table& table) {
  const int64_t hidden = config.hidden_size();
  const int64_t query = int64_t{config.num_attention_heads()} * config.head_dim();
  const int64_t key = int64_t{config.num_key_value_heads()} * config.head_dim();
  const bool qkv_bias = config.attention_bias() || config.qkv_bias();
  table.Add("model.embed_tokens.weight", {config.vocab_size(), hidden});
  for (int i = 0; i < config.num_hidden_layers(); ++i) {
    const std::string layer = absl::StrCat("model.layers.", i, ".");
    table.Add(layer + "input_layernorm.weight", {hidden});
    table.Linear(layer + "self_attn.q_proj", hidden, query, qkv_bias);
    table.Linear(layer + "self_attn.k_proj", hidden, key, qkv_bias);
    table.Linear(layer + "self_attn.v_proj", hidden, key, qkv_bias);
    table.Linear(layer + "self_attn.o_proj", query, hidden, config.attention_bias());
    table.Add(layer + "post_attention_layernorm.weight", {hidden});
    AddLlamaMlp(config, layer, table);
  }
  table.Add("model.norm.weight", {hidden});
  if (!config.tie_word_embeddings()) table.Add("lm_head.weight", {config.vocab_size(), hidden});
}

void AddGpt2(const v1::Gpt2Config& config, Table& table) {
  const int64_t hidden = config.n_embd();
  table.Add("transformer.wte.weight", {config.vocab_size(), hidden});
  table.Add("transformer.wpe.weight", {config.n_positions(), hidden});
  for (int i = 0; i < config.n_layer(); ++i) {
    const std::string layer = absl::StrCat("transformer.h.", i, ".");
    table.LayerNorm(layer + "ln_1", hidden);
    table.Conv1d(layer + "attn.c_attn", hidden, 3 * hidden);
    table.Conv1d(layer + "attn.c_proj", hidden, hidden);
    table.LayerNorm(layer + "ln_2", hidden);
    table.Conv1d(layer + "mlp.c_fc", hidden, config.n_inner());
    table.Conv1d(layer + "mlp.c_proj", config.n_inner(), hidden);
  }
  table.LayerNorm("transformer.ln_f", hidden);
  if (!config.tie_word_embeddings()) table.Add("lm_head.weight", {config.vocab_size(), hidden});
}

void AddBert(const v1::BertConfig& config, Table& table) {
  const int64_t hidden = config.hidden_size();
  const int64_t vocabulary = config.vocab_size();
  table.Add("bert.embeddings.word_embeddings.weight", {vocabulary, hidden});
  table.Add("bert.embeddings.position_embeddings.weight",
            {config.max_position_embeddings(), hidden});
  table.Add("bert.embeddings.token_type_embeddings.weight", {config.type_vocab_size(), hidden});
  table.LayerNorm("bert.embeddings.LayerNorm", hidden);
  for (int i = 0; i < config.num_hidden_layers(); ++i) {
    const std::string layer = absl::StrCat("bert.encoder.layer.", i, ".");
    for (const char* name : {"self.query", "self.key", "self.value", "output.dense"}) {
      table.Linear(layer + "attention." + name, hidden, hidden, /*bias=*/true);
    }
    table.LayerNorm(layer + "attention.output.LayerNorm", hidden);
    table.Linear(layer + "intermediate.dense", hidden, config.intermediate_size(), /*bias=*/true);
    table.Linear(layer + "output.dense", config.intermediate_size(), hidden, /*bias=*/true);
    table.LayerNorm(layer + "output.LayerNorm", hidden);
  }
  table.Linear("cls.predictions.transform.dense", hidden, hidden, /*bias=*/true);
  table.LayerNorm("cls.predictions.transform.LayerNorm", hidden);
  if (!config.tie_word_embeddings()) {
    table.Add("cls.predictions.decoder.weight", {vocabulary, hidden});
    // Untying parts the two biases too, and this is the one that transformers then uses.
    table.Renamed("cls.predictions.bias", {vocabulary}, "cls.predictions.decoder.bias");
  }
  table.Add("cls.predictions.bias", {vocabulary});
}

}  // namespace

std::vector<ModelTensor> ModelTensors(const v1::ModelSpec& model) {
  Table table;
  if (model.has_llama()) AddLlama(model.llama(), table);
  if (model.has_gpt2()) AddGpt2(model.gpt2(), table);
  if (model.has_bert()) AddBert(model.bert(), table);
  return table.Take();
}

}  // namespace lockstep
