#include "common/tokenizer/word_piece.h"

#include <algorithm>

#include "common/tokenizer/unicode.h"

namespace lockstep {

WordPiece::WordPiece(const TokenizerDefinition& definition)
    : starts_(definition.vocabulary),
      unknown_(*definition.unknown),
      max_word_characters_(definition.max_word_characters) {
  for (const auto& [token, id] : starts_) {
    longest_token_ = std::max(longest_token_, token.size());
    if (token.starts_with(definition.subword_prefix)) {
      continuations_.emplace(token.substr(definition.subword_prefix.size()), id);
    }
  }
}

void WordPiece::Append(std::string_view word, std::vector<TokenId>& ids) const {
  const size_t characters = word.size() - std::ranges::count_if(word, IsContinuationByte);
  const size_t before = ids.size();
  if (characters <= max_word_characters_ && AppendPieces(word, ids)) return;
  ids.resize(before);
  ids.push_back(unknown_);
}

bool WordPiece::AppendPieces(std::string_view word, std::vector<TokenId>& ids) const {
  for (const Vocabulary* tokens = &starts_; !word.empty(); tokens = &continuations_) {
    size_t length = std::min(word.size(), longest_token_);
    for (; length > 0; --length) {
      if (length < word.size() && IsContinuationByte(word[length])) continue;
      const auto found = tokens->find(word.substr(0, length));
      if (found == tokens->end()) continue;
      ids.push_back(found->second);
      break;
    }
    if (length == 0) return false;
    word.remove_prefix(length);
  }
  return true;
}

}  // namespace lockstep
