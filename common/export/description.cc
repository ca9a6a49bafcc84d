#include "common/export/description.h"

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/checkpoint/file_system.h"
#include "common/job/job.h"
#include "common/pretrained/config.h"
#include "common/pretrained/json_file.h"
#include "common/tokenizer/bytes_file.h"
#include "common/tokenizer/tokenizer.h"

namespace lockstep {
namespace {

using Json = nlohmann::json;
using Files = std::map<std::string, std::string>;

constexpr int64_t kMaxFileBytes = int64_t{128} << 20;
// It takes tokenizer.json as it is. The class of a model type may put in steps of its own.
constexpr const char* kPlainClass = "PreTrainedTokenizerFast";

std::string Printed(const Json& json) { return json.dump(2) + "\n"; }

// The tokenizer's files, and what was saved beside them. What is missing is empty.
struct Source {
  Files copies;
  Json tokenizer_config = Json::object();
  Json config = Json::object();
  Json generation_config = Json::object();
};

absl::StatusOr<Source> ReadSource(const std::string& path) {
  if (path == kBytesTokenizer) return Source{.copies = {{"tokenizer.json", BytesTokenizerJson()}}};
  std::error_code ignored;
  std::filesystem::path file = path;
  if (std::filesystem::is_directory(file, ignored)) file /= "tokenizer.json";
  const std::filesystem::path folder = file.parent_path();
  Source source;
  ASSIGN_OR_RETURN(source.copies["tokenizer.json"], ReadWholeFile(file, kMaxFileBytes));
  for (const char* name : {"special_tokens_map.json", "chat_template.jinja"}) {
    if (!std::filesystem::exists(folder / name, ignored)) continue;
    ASSIGN_OR_RETURN(source.copies[name], ReadWholeFile(folder / name, kMaxFileBytes));
  }
  for (const auto& [name, json] :
       {std::pair("tokenizer_config.json", &source.tokenizer_config),
        std::pair("generation_config.json", &source.generation_config)}) {
    if (!std::filesystem::exists(folder / name, ignored)) continue;
    ASSIGN_OR_RETURN(*json, ReadJsonObject(folder / name));
  }
  // So common a name may belong to anything.
  source.config = ReadJsonObject(folder / "config.json").value_or(Json::object());
  if (!source.config.contains("model_type")) source.config = Json::object();
  return source;
}

// Puts the token that training ended documents with among those at which generation stops.
void AddEnd(TokenId end, Json& ids) {
  if (ids.is_null()) ids = end;
  if (std::find(ids.begin(), ids.end(), end) != ids.end()) return;
  if (!ids.is_array()) ids = Json::array({ids});
  ids.push_back(end);
}

absl::Status AddTokenizer(const v1::JobSpec& job, const std::string& path, Json& config,
                          Files& files) {
  ASSIGN_OR_RETURN(const Tokenizer tokenizer, Tokenizer::Load(path));
  const int vocabulary = VocabularySize(job.model());
  ASSIGN_OR_RETURN(Source source, ReadSource(path));
  const std::optional<TokenId> end = job.data().end_token().empty()
                                         ? tokenizer.end_token()
                                         : tokenizer.FindToken(job.data().end_token());

  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    const Json id = source.config.value(key, Json());
    if (id.is_array() || (id.is_number_unsigned() && id < vocabulary)) config[key] = id;
  }
  if (end && !job.model().has_bert()) {
    AddEnd(*end, config["eos_token_id"]);
    if (!source.generation_config.empty()) AddEnd(*end, source.generation_config["eos_token_id"]);
  }
  if (!source.generation_config.empty()) {
    files["generation_config.json"] = Printed(source.generation_config);
  }

  // Without a class, transformers goes by the model's type, which is right only if it is unchanged.
  Json& settings = source.tokenizer_config;
  if (!settings.contains("tokenizer_class") &&
      source.config["model_type"] != config["model_type"]) {
    settings["tokenizer_class"] = kPlainClass;
    // transformers would make an ordinary token special, and so change how text is encoded.
    const auto name = [&](const char* role, std::optional<TokenId> id) {
      if (id && tokenizer.IsSpecial(*id)) settings.emplace(role, *tokenizer.TokenText(*id));
    };
    name(job.model().has_bert() ? "sep_token" : "eos_token", end);
    name("mask_token", tokenizer.mask_token());
    name("pad_token", tokenizer.FindToken("[PAD]"));
    name("cls_token", tokenizer.FindToken("[CLS]"));
  }
  files["tokenizer_config.json"] = Printed(settings);
  files.merge(source.copies);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Files> DescribeModel(const v1::JobSpec& job, const Precision& precision,
                                    const std::string& tokenizer) {
  ASSIGN_OR_RETURN(const std::string text, ModelConfigJson(job.model()));
  ASSIGN_OR_RETURN(Json config, ParseJsonObject(text));
  // transformers 4 reads the second.
  config["dtype"] = config["torch_dtype"] = precision.torch;
  // Left out, they would be those of the model type's first tokenizer.
  config["bos_token_id"] = config["eos_token_id"] = config["pad_token_id"] = nullptr;
  Files files;
  if (!tokenizer.empty()) {
    if (const absl::Status status = AddTokenizer(job, tokenizer, config, files); !status.ok()) {
      return absl::FailedPreconditionError(
          absl::StrCat(status.message(), "; --tokenizer takes another, or `none`"));
    }
  }
  files["config.json"] = Printed(config);
  return files;
}

}  // namespace lockstep
