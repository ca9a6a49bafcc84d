// Finds places where a text can be cut without changing its ids, so that a long one can be read
// piece by piece and shared among threads.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/tokenizer/definition.h"
#include "common/tokenizer/pattern.h"

namespace lockstep {

// Every pre-tokenizer that is implemented ends a word before a space that follows anything but
// white space, and before a line break or punctuation that follows a letter or a number. None looks
// behind, nor ahead from anything but white space. Those are the places, less any that an added
// token could touch.
class CutFinder {
 public:
  // The added tokens' contents are as they are looked for: normalized, where that applies.
  CutFinder(const Normalization& normalization, std::span<const SplitStep> steps,
            std::span<const AddedToken> added_tokens);

  // See Tokenizer::LastCut.
  size_t LastCut(std::string_view start) const;

 private:
  bool CanCutAfter(std::string_view before, bool space_follows) const;

  Normalization normalization_;
  Pattern letter_or_number_{R"([\p{L}\p{N}])"};
  // The characters before which a cut may fall.
  std::vector<std::string> followers_;
};

}  // namespace lockstep
