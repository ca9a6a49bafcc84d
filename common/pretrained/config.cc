#include "common/pretrained/config.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/base/status_macros.h"
#include "common/checkpoint/safetensors.h"
#include "common/pretrained/json_file.h"

namespace lockstep {
namespace {

using ::google::protobuf::FieldDescriptor;
using ::google::protobuf::Message;
using Json = nlohmann::json;

constexpr size_t kMaxProblemsListed = 20;

// A `model_type`. Each list of options is a JSON object or shell patterns between spaces.
struct Family {
  std::string_view type;
  std::string_view architecture;
  v1::ModelSpec::KindCase kind;
  // Fields of our message that this type lacks, and that keep their defaults.
  std::string_view lacks;
  // Its defaults, where they are not those of a job.
  std::string_view defaults;
  // Options with the only values that are implemented. The first is transformers' usual one.
  std::string_view fixed;
  // Options that change nothing in a language model that has those values.
  std::string_view idle;
};

constexpr auto kFamilies = std::to_array<Family>({
    {.type = "llama",
     .architecture = "LlamaForCausalLM",
     .kind = v1::ModelSpec::kLlama,
     .lacks = "qkv_bias *expert* router_*",
     .defaults = "{}",
     .fixed = R"({"hidden_act": ["silu", "swish"], "rope_interleaved": [false]})",
     .idle = "pretraining_tp is_llama_config max_sequence_length"},
    {.type = "mistral",
     .architecture = "MistralForCausalLM",
     .kind = v1::ModelSpec::kLlama,
     .lacks = "*_bias *expert* router_*",
     .defaults = R"({"intermediate_size": 14336, "num_key_value_heads": 8,
                     "max_position_embeddings": 131072, "sliding_window": 4096})",
     .fixed = R"({"hidden_act": ["silu", "swish"]})"},
    {.type = "mixtral",
     .architecture = "MixtralForCausalLM",
     .kind = v1::ModelSpec::kLlama,
     .lacks = "*_bias",
     .defaults = R"({"intermediate_size": 14336, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
                     "max_position_embeddings": 131072, "rope_theta": 1e6, "num_local_experts": 8})",
     .fixed = R"({"hidden_act": ["silu", "swish"], "router_jitter_noise": [0.0]})"},
    {.type = "qwen2",
     .architecture = "Qwen2ForCausalLM",
     .kind = v1::ModelSpec::kLlama,
     .lacks = "*_bias *expert* router_*",
     .defaults = R"({"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
                     "max_position_embeddings": 32768})",
     .fixed =
         R"({"hidden_act": ["silu", "swish"], "use_sliding_window": [false], "use_mrope": [false]})",
     .idle = "sliding_window max_window_layers"},
    {.type = "gpt2",
     .architecture = "GPT2LMHeadModel",
     .kind = v1::ModelSpec::kGpt2,
     .defaults = "{}",
     .fixed = R"({"activation_function": ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"],
                  "scale_attn_weights": [true], "scale_attn_by_inverse_layer_idx": [false],
                  "reorder_and_upcast_attn": [false], "n_special": [0]})",
     .idle = "n_ctx summary_* predict_special_tokens"},
    {.type = "bert",
     .architecture = "BertForMaskedLM",
     .kind = v1::ModelSpec::kBert,
     .defaults = "{}",
     .fixed = R"({"hidden_act": ["gelu"], "position_embedding_type": ["absolute"],
                  "is_decoder": [false], "directionality": ["bidi"]})",
     .idle = "pooler_* classifier_dropout"},
});

constexpr std::string_view kFixedForAll = R"({"add_cross_attention": [false],
    "is_encoder_decoder": [false], "tie_encoder_decoder": [false], "pruned_heads": [{}]})";

// Notes, labels, settings of transformers' own running and generating, and token ids, which are
// read where they are needed.
constexpr std::string_view kIdleForAll =
    "_* *_version *_token_id transformers.js_config unsloth_* name_or_path model_type "
    "architectures dtype torch_dtype tokenizer_class id2label label2id num_labels problem_type "
    "finetuning_task task_specific_params prefix use_cache use_bfloat16 torchscript "
    "tf_legacy_loss gradient_checkpointing chunk_size_feed_forward attn_implementation output_* "
    "return_dict* do_sample temperature top_k top_p typical_p max_length min_length num_beam* "
    "num_return_sequences early_stopping *_penalty *no_repeat_ngram_size remove_invalid_values "
    "*suppress_tokens bad_words_ids";

bool MatchesAny(std::string_view patterns, const std::string& name) {
  const std::vector<std::string> list = absl::StrSplit(patterns, ' ', absl::SkipEmpty());
  return std::ranges::any_of(list, [&](const std::string& pattern) {
    return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  });
}

const Family* FindFamily(std::string_view type) {
  const auto* found = std::ranges::find(kFamilies, type, &Family::type);
  return found == kFamilies.end() ? nullptr : found;
}

const FieldDescriptor* KindField(const Family& family) {
  return v1::ModelSpec::descriptor()->FindFieldByNumber(family.kind);
}

std::string Brief(const Json& value) {
  constexpr size_t kLongest = 60;
  const std::string text = value.dump(-1, ' ', /*ensure_ascii=*/true);
  return text.size() > kLongest ? text.substr(0, kLongest) + "..." : text;
}

// Null if it is absent.
Json Take(Json& object, const std::string& key) {
  const auto found = object.find(key);
  if (found == object.end()) return nullptr;
  Json value = std::move(*found);
  object.erase(found);
  return value;
}

// Takes the options out of a config one by one, so that what is left is what is not implemented.
class ConfigParser {
 public:
  ConfigParser(const Family& family, Json config) : family_(family), config_(std::move(config)) {}

  absl::StatusOr<v1::ModelSpec> Parse() {
    Json merged = Json::parse(family_.defaults);
    merged.update(config_);
    config_ = std::move(merged);

    v1::ModelSpec model;
    if (family_.kind == v1::ModelSpec::kLlama) TakeRope(*model.mutable_llama());
    TakeFields(config_, "",
               *v1::ModelSpec::GetReflection()->MutableMessage(&model, KindField(family_)));
    if (family_.type == "qwen2") model.mutable_llama()->set_qkv_bias(true);
    if (model.has_llama()) TakeWindow(model.llama());
    TakeFixed(Json::parse(family_.fixed));
    TakeFixed(Json::parse(kFixedForAll));
    for (const auto& [key, value] : config_.items()) {
      if (MatchesAny(kIdleForAll, key) || MatchesAny(family_.idle, key)) continue;
      // Converted models often keep a Llama option, turned off, that their own type lacks.
      if (!value.is_null() && !(value == false && MatchesAny(family_.lacks, key)))
        Refuse(key, value);
    }
    if (problems_.empty()) return model;
    problems_.resize(std::min(problems_.size(), kMaxProblemsListed));
    return absl::InvalidArgumentError(absl::StrJoin(problems_, "; "));
  }

 private:
  void Refuse(const std::string& key, const Json& value, std::string_view hint = "") {
    problems_.push_back(
        absl::StrCat(QuoteName(key), ": ", Brief(value), " is not implemented", hint));
  }

  // The numbers and flags that have the same name in the config and in the message.
  void TakeFields(Json& object, const std::string& prefix, Message& message) {
    const google::protobuf::Reflection& reflection = *message.GetReflection();
    for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
      const FieldDescriptor* field = message.GetDescriptor()->field(i);
      const std::string name(field->name());
      if (MatchesAny(family_.lacks, name)) continue;
      const Json value = Take(object, name);
      if (value.is_null()) continue;
      const double number = value.is_number() ? value.get<double>() : NAN;
      if (field->type() == FieldDescriptor::TYPE_BOOL && value.is_boolean()) {
        reflection.SetBool(&message, field, value.get<bool>());
      } else if (field->type() == FieldDescriptor::TYPE_DOUBLE && value.is_number()) {
        reflection.SetDouble(&message, field, number);
      } else if (field->type() == FieldDescriptor::TYPE_INT32 && std::abs(number) < 0x1p31 &&
                 number == std::floor(number)) {
        reflection.SetInt32(&message, field, static_cast<int32_t>(number));
      } else {
        problems_.push_back(absl::StrCat(QuoteName(prefix + name), ": ", Brief(value),
                                         " is not of the type ", field->type_name()));
      }
    }
  }

  // transformers 4 has `rope_theta` and `rope_scaling`; 5 has both in `rope_parameters`. Where a
  // config mixes them, this prefers what 5 does.
  void TakeRope(v1::LlamaConfig& llama) {
    const Json old_layout = Take(config_, "rope_scaling");
    const Json new_layout = Take(config_, "rope_parameters");
    const std::string key = old_layout.empty() ? "rope_parameters" : "rope_scaling";
    Json rope = old_layout.empty() ? new_layout : old_layout;
    if (rope.is_null()) rope = Json::object();
    if (!rope.is_object()) return Refuse(key, rope);
    if (rope.contains("rope_theta")) config_["rope_theta"] = Take(rope, "rope_theta");
    for (Json* holder : {&config_, &rope}) {
      const Json part = Take(*holder, "partial_rotary_factor");
      if (!part.is_null() && part != 1) Refuse("partial_rotary_factor", part);
    }

    const std::string type_key = rope.contains("rope_type") ? "rope_type" : "type";
    const Json type = Take(rope, type_key);
    rope.erase("type");
    if (type == "linear" || type == "llama3") {
      // Linear scaling does not depend on it.
      if (type == "linear") rope.erase("original_max_position_embeddings");
      TakeFields(rope, key + ".", *llama.mutable_rope_scaling());
      llama.mutable_rope_scaling()->set_rope_type(type.get<std::string>());
    } else if (!type.is_null() && type != "default") {
      return Refuse(key + "." + type_key, type, R"(, only "default", "linear" and "llama3")");
    }
    for (const auto& [name, value] : rope.items()) {
      if (!value.is_null()) Refuse(key + "." + name, value);
    }
  }

  // Every token must see all those before it.
  void TakeWindow(const v1::LlamaConfig& llama) {
    const Json layers = Take(config_, "layer_types");
    const auto full = [](const Json& layer) { return layer == "full_attention"; };
    if (!std::all_of(layers.begin(), layers.end(), full)) Refuse("layer_types", layers);
    const auto window = config_.find("sliding_window");
    if (window != config_.end() && window->is_number() && llama.has_max_position_embeddings() &&
        *window >= llama.max_position_embeddings()) {
      config_.erase(window);
    }
  }

  void TakeFixed(const Json& fixed) {
    for (const auto& [key, allowed] : fixed.items()) {
      const Json value = Take(config_, key);
      if (value.is_null() || std::find(allowed.begin(), allowed.end(), value) != allowed.end())
        continue;
      Refuse(key, value, ", only " + allowed[0].dump());
    }
  }

  const Family& family_;
  Json config_;
  std::vector<std::string> problems_;
};

absl::StatusOr<v1::ModelSpec> ModelOf(Json config) {
  const Json type = config.value("model_type", Json());
  const Family* family = type.is_string() ? FindFamily(type.get<std::string>()) : nullptr;
  if (family != nullptr) return ConfigParser(*family, std::move(config)).Parse();
  if (type.is_null()) return absl::InvalidArgumentError(R"(it has no "model_type")");
  const auto name = [](std::string* text, const Family& known) { text->append(known.type); };
  return absl::InvalidArgumentError(absl::StrCat(R"("model_type": )", Brief(type),
                                                 " is not implemented, only ",
                                                 absl::StrJoin(kFamilies, ", ", name)));
}

const Family* FamilyOf(const v1::ModelSpec& model) {
  if (model.has_gpt2()) return FindFamily("gpt2");
  if (model.has_bert()) return FindFamily("bert");
  if (!model.has_llama()) return nullptr;
  if (model.llama().num_local_experts() > 0) return FindFamily("mixtral");
  return FindFamily(model.llama().qkv_bias() ? "qwen2" : "llama");
}

Json FieldsOf(const Message& message) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  Json object = Json::object();
  for (const FieldDescriptor* field : fields) {
    Json& value = object[std::string(field->name())];
    switch (field->type()) {
      case FieldDescriptor::TYPE_BOOL:
        value = reflection.GetBool(message, field);
        break;
      case FieldDescriptor::TYPE_INT32:
        value = reflection.GetInt32(message, field);
        break;
      case FieldDescriptor::TYPE_DOUBLE:
        value = reflection.GetDouble(message, field);
        break;
      case FieldDescriptor::TYPE_STRING:
        value = reflection.GetString(message, field);
        break;
      default:
        value = FieldsOf(reflection.GetMessage(message, field));
    }
  }
  return object;
}

}  // namespace

absl::StatusOr<v1::ModelSpec> ParseModelConfig(std::string_view json) {
  ASSIGN_OR_RETURN(Json config, ParseJsonObject(json));
  return ModelOf(std::move(config));
}

absl::StatusOr<v1::ModelSpec> ReadModelConfig(const std::string& folder) {
  const std::string path = folder + "/config.json";
  ASSIGN_OR_RETURN(Json config, ReadJsonObject(path));
  absl::StatusOr<v1::ModelSpec> model = ModelOf(std::move(config));
  if (model.ok()) return model;
  return absl::InvalidArgumentError(absl::StrCat(path, ": ", model.status().message()));
}

absl::StatusOr<std::vector<int>> ReadEndTokens(const std::string& folder) {
  std::vector<int> ids;
  for (const char* name : {"/generation_config.json", "/config.json"}) {
    absl::StatusOr<Json> config = ReadJsonObject(folder + name);
    if (absl::IsNotFound(config.status())) continue;
    RETURN_IF_ERROR(config.status());
    // A single number iterates as a list of one, and null as none.
    for (const Json& id : Take(*config, "eos_token_id")) {
      if (!id.is_number_integer() || id < -1 || id > INT32_MAX) {
        return absl::InvalidArgumentError(
            absl::StrCat(folder, name, R"(: "eos_token_id": )", Brief(id), " is no token id"));
      }
      ids.push_back(id.get<int>());
    }
    if (!ids.empty()) break;
  }
  return ids;
}

absl::StatusOr<std::optional<int>> ReadPaddingToken(const std::string& folder, int vocabulary) {
  const std::string path = folder + "/config.json";
  ASSIGN_OR_RETURN(Json config, ReadJsonObject(path));
  const Json usual = config["model_type"] == "bert" ? Json(0) : Json();
  const Json id = config.value("pad_token_id", usual);
  if (id.is_null()) return std::nullopt;
  if (!id.is_number_integer() || id.get<double>() < -vocabulary || id.get<double>() >= vocabulary) {
    return absl::InvalidArgumentError(absl::StrCat(
        path, R"(: "pad_token_id": )", Brief(id), " is not one of the ", vocabulary, " token ids"));
  }
  // As in PyTorch, a negative one counts from the end.
  const int row = id.get<int>();
  return row < 0 ? row + vocabulary : row;
}

absl::StatusOr<std::string> ModelConfigJson(const v1::ModelSpec& model) {
  const Family* family = FamilyOf(model);
  if (family == nullptr) {
    return absl::FailedPreconditionError("model.graph: transformers has no such model");
  }
  if (family->type == "llama" &&
      model.llama().hidden_size() % model.llama().num_attention_heads() != 0) {
    return absl::FailedPreconditionError(
        "model.llama.num_attention_heads: transformers needs it to divide hidden_size");
  }
  Json config = {{"model_type", family->type},
                 {"architectures", Json::array({family->architecture})}};
  const Json fields =
      FieldsOf(v1::ModelSpec::GetReflection()->GetMessage(model, KindField(*family)));
  for (const auto& [key, value] : fields.items()) {
    if (!MatchesAny(family->lacks, key)) {
      config[key] = value;
    } else if (value == true && !(key == "qkv_bias" && family->type == "qwen2")) {
      return absl::FailedPreconditionError(
          absl::StrCat("model.llama.", key, ": the ", family->type, " of transformers has none"));
    }
  }
  const char* activation = model.has_gpt2() ? "activation_function" : "hidden_act";
  config[activation] = Json::parse(family->fixed)[activation][0];
  if (family->type == "mixtral") config["sliding_window"] = nullptr;
  return config.dump(2) + "\n";
}

}  // namespace lockstep
