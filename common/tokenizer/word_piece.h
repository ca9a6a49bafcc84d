// WordPiece encoding of single words: again and again, the longest token that fits.
#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "common/tokenizer/definition.h"

namespace lockstep {

class WordPiece {
 public:
  explicit WordPiece(const TokenizerDefinition& definition);

  // A word that is too long, or has a part that no token fits, is one unknown token.
  void Append(std::string_view word, std::vector<TokenId>& ids) const;

 private:
  bool AppendPieces(std::string_view word, std::vector<TokenId>& ids) const;

  Vocabulary starts_;
  Vocabulary continuations_;  // Without their prefix.
  TokenId unknown_;
  size_t max_word_characters_;
  size_t longest_token_ = 0;
};

}  // namespace lockstep
