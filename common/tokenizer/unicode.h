// UTF-8, and characters' properties as the `tokenizers` library sees them. It takes some from older
// versions of Unicode than utf8proc's, and ids must not depend on that difference.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace lockstep {

// The length of the longest start of `bytes` that is UTF-8.
size_t ValidUtf8Length(std::string_view bytes);

// Moves `bytes` to `text`, with U+FFFD for each stretch that is not UTF-8. If `more` may follow, an
// unfinished last character stays behind.
void MoveAsUtf8(std::string& bytes, bool more, std::string& text);

void AppendUtf8(char32_t c, std::string& text);

inline bool IsContinuationByte(char byte) { return (byte & 0xc0) == 0x80; }

// Reads the character at `at` of valid UTF-8, and moves past it.
inline char32_t NextCharacter(std::string_view text, size_t& at) {
  const auto first = static_cast<unsigned char>(text[at++]);
  if (first < 0x80) return first;
  const int rest = first >= 0xf0 ? 3 : first >= 0xe0 ? 2 : 1;
  char32_t c = first & (0x3f >> rest);
  for (int i = 0; i < rest; ++i) c = (c << 6) | (text[at++] & 0x3f);
  return c;
}

// Reads the character that ends at `at` of valid UTF-8, and moves to its start.
inline char32_t PreviousCharacter(std::string_view text, size_t& at) {
  do --at;
  while (IsContinuationByte(text[at]));
  size_t end = at;
  return NextCharacter(text, end);
}

bool IsWhiteSpace(char32_t c);
bool IsNumeric(char32_t c);
// `\w` of a regular expression.
bool IsWordCharacter(char32_t c);

// BERT's classes, which follow Unicode 8.
bool IsBertControl(char32_t c);
bool IsBertPunctuation(char32_t c);
bool IsBertIdeograph(char32_t c);
bool IsBertAccent(char32_t c);

// Whether normal forms must pass it by, as they follow Unicode 9.
bool IsTooNewToNormalize(char32_t c);

}  // namespace lockstep
