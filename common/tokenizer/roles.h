// Which token ends a document, and which one masks. tokenizer.json does not say, but the files that
// transformers saves beside it do.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "common/tokenizer/tokenizer.h"

namespace lockstep {

struct TokenRoles {
  std::optional<TokenId> end;
  std::optional<TokenId> mask;
};

// By the tokens' usual names.
TokenRoles UsualRoles(const Tokenizer& tokenizer);

// As the files in `folder` say, and where they are silent as above. A role that they give to a
// token that the tokenizer lacks stays empty.
absl::StatusOr<TokenRoles> ReadRoles(const Tokenizer& tokenizer, const std::string& folder);

}  // namespace lockstep
