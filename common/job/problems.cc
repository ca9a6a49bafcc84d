#include "common/job/problems.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace lockstep {

absl::Status JobProblemsToStatus(const JobProblems& problems) {
  // Keeps the message within what gRPC carries.
  constexpr size_t kMaxLines = 40;
  if (problems.empty()) return absl::OkStatus();
  std::string message = "invalid job:";
  for (size_t i = 0; i < std::min(problems.size(), kMaxLines); ++i) {
    const auto& [field, text] = problems[i];
    absl::StrAppend(&message, "\n  ", field, field.empty() ? "" : ": ", text);
  }
  if (problems.size() > kMaxLines) {
    absl::StrAppend(&message, "\n  and ", problems.size() - kMaxLines, " more");
  }
  return absl::InvalidArgumentError(message);
}

std::string FieldPath(std::string_view parent, std::string_view name) {
  return absl::StrCat(parent, parent.empty() ? "" : ".", name);
}

std::string ElementPath(std::string_view parent, int index) {
  return absl::StrCat(parent, "[", index, "]");
}

std::string KeyPath(std::string_view parent, std::string_view key) {
  return absl::StrCat(parent, "[", QuoteForMessage(key), "]");
}

std::string QuoteForMessage(std::string_view text) {
  constexpr size_t kMaxBytes = 80;
  const auto continues_character = [](char c) { return (c & 0xc0) == 0x80; };
  size_t end = std::min(text.size(), kMaxBytes);
  while (end > 0 && end < text.size() && continues_character(text[end])) --end;
  return absl::StrCat("\"", absl::Utf8SafeCHexEscape(text.substr(0, end)),
                      end < text.size() ? "...\"" : "\"");
}

}  // namespace lockstep
