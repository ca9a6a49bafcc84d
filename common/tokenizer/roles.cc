#include "common/tokenizer/roles.h"

#include <initializer_list>
#include <string_view>

#include "common/base/status_macros.h"
#include "common/checkpoint/file_system.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

using Json = nlohmann::json;

constexpr int64_t kMaxFileBytes = int64_t{16} << 20;

std::optional<TokenId> FirstKnown(const Tokenizer& tokenizer,
                                  std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) {
    if (const std::optional<TokenId> id = tokenizer.FindToken(name)) return id;
  }
  return std::nullopt;
}

// Empty if there is no such file.
absl::StatusOr<Json> ReadObject(const std::string& path) {
  const absl::StatusOr<std::string> text = ReadWholeFile(path, kMaxFileBytes);
  if (absl::IsNotFound(text.status())) return Json::object();
  if (!text.ok()) return absl::InvalidArgumentError(text.status().message());
  Json json = Json::parse(*text, nullptr, /*allow_exceptions=*/false);
  if (!json.is_object()) return absl::InvalidArgumentError(path + " is not a JSON object");
  return json;
}

// A token is given as a string, or as an object with its `content`.
void Apply(const Tokenizer& tokenizer, const Json& file, std::string_view key,
           std::optional<TokenId>& role) {
  if (!file.contains(key)) return;
  const Json& entry = file[key];
  const Json& token = entry.contains("content") ? entry["content"] : entry;
  if (token.is_string()) role = tokenizer.FindToken(token.get_ref<const std::string&>());
}

std::optional<TokenId> EndOfModel(const Tokenizer& tokenizer, const Json& config) {
  if (!config.contains("eos_token_id")) return std::nullopt;
  const Json& entry = config["eos_token_id"];
  const Json& id = entry.is_array() && !entry.empty() ? entry[0] : entry;
  // transformers fills in a default id, which is an ordinary token of most other tokenizers.
  if (!id.is_number_unsigned() || id.get<uint64_t>() > INT32_MAX ||
      !tokenizer.IsSpecial(id.get<TokenId>())) {
    return std::nullopt;
  }
  return id.get<TokenId>();
}

}  // namespace

TokenRoles UsualRoles(const Tokenizer& tokenizer) {
  return {FirstKnown(tokenizer, {"<|endoftext|>", "<|end_of_text|>", "[SEP]", "</s>", "<eos>"}),
          FirstKnown(tokenizer, {"[MASK]", "<mask>"})};
}

absl::StatusOr<TokenRoles> ReadRoles(const Tokenizer& tokenizer, const std::string& folder) {
  // Each source overrides those before it.
  TokenRoles roles = UsualRoles(tokenizer);
  // So common a name may belong to anything, so a config.json that is broken is no error here.
  if (const absl::StatusOr<Json> config = ReadObject(folder + "/config.json"); config.ok()) {
    if (const std::optional<TokenId> end = EndOfModel(tokenizer, *config)) roles.end = end;
  }
  ASSIGN_OR_RETURN(const Json map, ReadObject(folder + "/special_tokens_map.json"));
  ASSIGN_OR_RETURN(const Json config, ReadObject(folder + "/tokenizer_config.json"));
  for (const std::string_view key : {"sep_token", "eos_token"}) {
    for (const Json* file : {&map, &config}) Apply(tokenizer, *file, key, roles.end);
  }
  for (const Json* file : {&map, &config}) Apply(tokenizer, *file, "mask_token", roles.mask);
  return roles;
}

}  // namespace lockstep
