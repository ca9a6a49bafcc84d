#include "common/tokenizer/unicode.h"

#include <utf8_validity.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <span>

#include "absl/strings/ascii.h"

namespace lockstep {
namespace {

struct CharacterRange {
  char32_t first;
  char32_t last;
};

// Of the format characters, non-spacing marks and punctuation, these hold exactly the ones that
// Unicode 8 did not have as such. The tests compare every character with the library.
constexpr CharacterRange kNewCategories[] = {
    {0x61d, 0x61d},     {0x7fd, 0x7fd},     {0x890, 0x8e2},     {0x9fd, 0x9fe},
    {0xa76, 0xa76},     {0xafa, 0xaff},     {0xb55, 0xb55},     {0xc04, 0xc3c},
    {0xc77, 0xc77},     {0xc84, 0xc84},     {0xd00, 0xd00},     {0xd3b, 0xd3c},
    {0xd81, 0xd81},     {0xeba, 0xeba},     {0xece, 0xece},     {0x180f, 0x1886},
    {0x1abf, 0x1aeb},   {0x1b4e, 0x1b4f},   {0x1b7d, 0x1b7f},   {0x1df6, 0x1dfb},
    {0x2e43, 0x2e5d},   {0xa82c, 0xa82c},   {0xa8c5, 0xa8c5},   {0xa8ff, 0xa8ff},
    {0xa9bd, 0xa9bd},   {0x10d24, 0x10f89}, {0x11070, 0x11074}, {0x110c2, 0x110cd},
    {0x111c9, 0x111c9}, {0x111cf, 0x111cf}, {0x1123e, 0x11241}, {0x1133b, 0x1133b},
    {0x113bb, 0x1145e}, {0x11660, 0x1166c}, {0x116b9, 0x116b9}, {0x1182f, 0x11fff},
    {0x12ff1, 0x1612f}, {0x16d6d, 0x16f4f}, {0x16fe2, 0x16fe4}, {0x1cf00, 0x1cf46},
    {0x1e000, 0x1e6f5}, {0x1e944, 0x1e95f}};

// Likewise for Unicode 9 and the characters that take part in normalization.
constexpr CharacterRange kNewNormalization[] = {
    {0x7fd, 0x7fd},     {0x897, 0x8d3},     {0x9fe, 0x9fe},     {0xc3c, 0xc3c},
    {0xd3b, 0xd3c},     {0xeba, 0xeba},     {0x1715, 0x1715},   {0x1abf, 0x1aeb},
    {0x1df6, 0x1dfa},   {0xa82c, 0xa82c},   {0x105c9, 0x105e4}, {0x10d24, 0x10f85},
    {0x11070, 0x11070}, {0x1133b, 0x1133b}, {0x11382, 0x113d0}, {0x1145e, 0x1145e},
    {0x11839, 0x11a99}, {0x11d42, 0x1612f}, {0x16d63, 0x16ff1}, {0x1e08f, 0x1e6f5}};

constexpr CharacterRange kIdeographs[] = {
    {0x3400, 0x4dbf},   {0x4e00, 0x9fff},   {0xf900, 0xfaff},  {0x20000, 0x2a6df},
    {0x2a700, 0x2b81f}, {0x2b920, 0x2ceaf}, {0x2f800, 0x2fa1f}};

// The two joiners, and letters in circles and squares.
constexpr CharacterRange kOtherWordCharacters[] = {
    {0x200c, 0x200d}, {0x24b6, 0x24e9}, {0x1f130, 0x1f149}, {0x1f150, 0x1f169}, {0x1f170, 0x1f189}};

bool Contains(std::span<const CharacterRange> ranges, char32_t c) {
  if (c < ranges.front().first) return false;
  const auto range = std::ranges::lower_bound(ranges, c, {}, &CharacterRange::last);
  return range != ranges.end() && range->first <= c;
}

bool HasCategory(char32_t c, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(c);
  return category >= first && category <= last;
}

// How many bytes could still become one character, for `bytes` that do not start with a whole one.
size_t UnfinishedLength(std::string_view bytes) {
  const auto first = static_cast<unsigned char>(bytes[0]);
  if (first < 0xc2 || first > 0xf4) return 0;
  if (bytes.size() == 1) return 1;
  const auto second = static_cast<unsigned char>(bytes[1]);
  const int low = first == 0xe0 ? 0xa0 : first == 0xf0 ? 0x90 : 0x80;
  const int high = first == 0xed ? 0x9f : first == 0xf4 ? 0x8f : 0xbf;
  if (second < low || second > high) return 1;
  return bytes.size() > 2 && IsContinuationByte(bytes[2]) ? 3 : 2;
}

}  // namespace

size_t ValidUtf8Length(std::string_view bytes) { return utf8_range::SpanStructurallyValid(bytes); }

void MoveAsUtf8(std::string& bytes, bool more, std::string& text) {
  std::string_view rest = bytes;
  while (true) {
    const size_t valid = ValidUtf8Length(rest);
    text += rest.substr(0, valid);
    rest.remove_prefix(valid);
    if (rest.empty()) break;
    const size_t unfinished = UnfinishedLength(rest);
    if (more && unfinished == rest.size()) break;
    AppendUtf8(0xfffd, text);
    rest.remove_prefix(std::max<size_t>(unfinished, 1));
  }
  bytes.erase(0, bytes.size() - rest.size());
}

void AppendUtf8(char32_t c, std::string& text) {
  if (c < 0x80) return text.push_back(static_cast<char>(c));
  std::array<utf8proc_uint8_t, 4> bytes{};
  const size_t size = utf8proc_encode_char(c, bytes.data());
  text.append(reinterpret_cast<const char*>(bytes.data()), size);
}

bool IsWhiteSpace(char32_t c) {
  if (c < 0x80) return absl::ascii_isspace(c);
  return c == 0x85 || HasCategory(c, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool IsNumeric(char32_t c) {
  if (c < 0x80) return absl::ascii_isdigit(c);
  return HasCategory(c, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

bool IsWordCharacter(char32_t c) {
  return HasCategory(c, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_NL) ||
         utf8proc_category(c) == UTF8PROC_CATEGORY_PC || Contains(kOtherWordCharacters, c);
}

bool IsBertControl(char32_t c) {
  if (c < 0x80) return absl::ascii_iscntrl(c) && c != '\t' && c != '\n' && c != '\r';
  return c == 0xfffd || (HasCategory(c, UTF8PROC_CATEGORY_CC, UTF8PROC_CATEGORY_CO) &&
                         !Contains(kNewCategories, c));
}

bool IsBertPunctuation(char32_t c) {
  if (c < 0x80) return absl::ascii_ispunct(c);
  // These two have since changed their category, as have the two accents below.
  return c == 0x166d || c == 0x111c9 ||
         (HasCategory(c, UTF8PROC_CATEGORY_PC, UTF8PROC_CATEGORY_PO) &&
          !Contains(kNewCategories, c));
}

bool IsBertIdeograph(char32_t c) { return Contains(kIdeographs, c); }

bool IsBertAccent(char32_t c) {
  return c == 0x1734 || c == 0x1171e ||
         (utf8proc_category(c) == UTF8PROC_CATEGORY_MN && !Contains(kNewCategories, c));
}

bool IsTooNewToNormalize(char32_t c) { return Contains(kNewNormalization, c); }

}  // namespace lockstep
