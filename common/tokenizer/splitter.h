// The pre-tokenizer: divides normalized text into words, which the model encodes one by one.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/tokenizer/definition.h"
#include "common/tokenizer/pattern.h"

namespace lockstep {

class Splitter {
 public:
  using Sink = absl::FunctionRef<void(std::string_view)>;

  explicit Splitter(std::span<const SplitStep> steps);

  // Gives the words of valid UTF-8, none of them empty. False if PCRE2 gave up, for want of memory.
  bool Split(std::string_view text, Sink take) const { return SplitFrom(0, text, take); }

 private:
  struct Step {
    SplitStep kind;
    std::optional<Pattern> pattern;
  };

  bool SplitFrom(size_t index, std::string_view text, Sink take) const;
  static bool Apply(const Step& step, std::string_view text, Sink take);

  std::vector<Step> steps_;
};

}  // namespace lockstep
