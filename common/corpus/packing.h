// The special tokens that go around documents and samples.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/tokenizer/tokenizer.h"

namespace lockstep {

struct Packing {
  std::vector<TokenId> before_document;
  std::vector<TokenId> after_record;
  std::vector<TokenId> after_text_file;
};

// `end_token` is a token's text, or empty for none; without it the tokenizer decides. Errors do not
// name the field or flag.
absl::StatusOr<Packing> PackingFor(const Tokenizer& tokenizer,
                                   const std::optional<std::string>& end_token);

// Whether, like BERT's, its prefix and suffix belong around each sample and not each document.
bool FramesSamples(const Tokenizer& tokenizer);

}  // namespace lockstep
