// A regular expression over UTF-8, compiled to machine code by PCRE2.
#pragma once

#include <cstddef>
#include <memory>
#include <string_view>

#include "absl/functional/function_ref.h"

namespace lockstep {

// Thread-safe.
class Pattern {
 public:
  // `regex` is one of our own, so it compiles. Its `\s` is Unicode's white space.
  explicit Pattern(std::string_view regex);

  // Gives match after match of valid UTF-8, each from where the last ended, for as long as there is
  // one that is not empty. The result is the length that they cover.
  size_t Scan(std::string_view text, absl::FunctionRef<void(std::string_view)> take) const;

 private:
  struct Compiled;
  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace lockstep
