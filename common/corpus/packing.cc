#include "common/corpus/packing.h"

#include "absl/strings/str_cat.h"

namespace lockstep {

bool FramesSamples(const Tokenizer& tokenizer) {
  return tokenizer.mask_token() && !tokenizer.prefix().empty() && !tokenizer.suffix().empty();
}

absl::StatusOr<Packing> PackingFor(const Tokenizer& tokenizer,
                                   const std::optional<std::string>& end_token) {
  Packing packing;
  if (!FramesSamples(tokenizer)) {
    packing.before_document.assign(tokenizer.prefix().begin(), tokenizer.prefix().end());
  }
  if (end_token && end_token->empty()) return packing;
  if (!end_token && tokenizer.is_bytes()) {
    packing.after_record = {'\n'};
    return packing;
  }
  const std::optional<TokenId> id =
      end_token ? tokenizer.FindToken(*end_token) : tokenizer.end_token();
  if (!id) {
    return absl::InvalidArgumentError(
        end_token ? absl::StrCat("'", *end_token, "' is not one token of the tokenizer")
                  : "the tokenizer has no end token of its own; name one");
  }
  packing.after_record = packing.after_text_file = {*id};
  return packing;
}

}  // namespace lockstep
