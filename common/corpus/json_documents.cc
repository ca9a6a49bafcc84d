#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "common/base/status_macros.h"
#include "common/corpus/documents.h"
#include "common/corpus/text_stream.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxListedBytes = 200;

// Takes the wanted fields from the parser's events, and builds nothing of the others.
class RecordParser {
 public:
  explicit RecordParser(const RecordFields& fields) : fields_(fields) {}

  // Gives what is wrong with the line, or nothing.
  std::string Parse(std::string_view line) {
    prompt_.reset();
    text_.reset();
    depth_ = 0;
    wanted_ = nullptr;
    names_.clear();
    // The library would take it for the end of the line.
    if (absl::StrContains(line, '\0')) return "is not valid JSON: it has a zero byte";
    if (line.starts_with("```")) return "is a Markdown fence, not JSON";
    if (line.starts_with('#') || line.starts_with("//")) return "is a comment, which JSON lacks";
    if (!Json::sax_parse(line.data(), line.data() + line.size(), this)) return problem_;
    const bool lacks_prompt = !fields_.prompt.empty() && !prompt_;
    if (text_ && !lacks_prompt) return "";
    return absl::StrCat("has no field '", lacks_prompt ? fields_.prompt : fields_.text, "'",
                        names_.empty() ? "" : ", only ", names_);
  }

  std::string_view prompt() const { return prompt_ ? *prompt_ : std::string_view(); }
  std::string_view text() const { return *text_; }

  bool key(std::string& name) {
    if (depth_ != 1) return true;
    if (name == fields_.text) wanted_ = &text_;
    if (name == fields_.prompt && !name.empty()) wanted_ = &prompt_;
    if (names_.size() < kMaxListedBytes) {
      absl::StrAppend(&names_, names_.empty() ? "" : ", ", name.substr(0, kMaxListedBytes));
    }
    return true;
  }
  bool string(std::string& value) {
    if (wanted_ != nullptr) *std::exchange(wanted_, nullptr) = std::move(value);
    return Other("a string");
  }
  bool null() {
    if (wanted_ != nullptr) *std::exchange(wanted_, nullptr) = "";
    return Other("null");
  }
  bool boolean(bool /*value*/) { return Other("true or false"); }
  bool number_integer(int64_t /*value*/) { return Other("a number"); }
  bool number_unsigned(uint64_t /*value*/) { return Other("a number"); }
  bool number_float(double /*value*/, const std::string& /*text*/) { return Other("a number"); }
  bool binary(Json::binary_t& /*value*/) { return Other("binary"); }
  bool start_object(size_t /*size*/) { return depth_++ == 0 || Other("an object"); }
  bool start_array(size_t /*size*/) { return Other("an array") && ++depth_ > 0; }
  bool end_object() { return --depth_ >= 0; }
  bool end_array() { return --depth_ >= 0; }

  bool parse_error(size_t position, const std::string& /*token*/, const Json::exception& error) {
    // The library's message starts with its own idea of the line, and may end with all of it.
    std::string_view reason = error.what();
    if (const size_t dash = reason.find(" - "); dash != std::string_view::npos) {
      reason.remove_prefix(dash + 3);
    }
    problem_ = absl::StrCat("is not valid JSON at byte ", position, ": ",
                            reason.substr(0, std::min(reason.find(';'), kMaxListedBytes)));
    if (absl::StrContains(reason, "unexpected end of input")) {
      problem_ += "; each record must be whole on one line";
    }
    return false;
  }

 private:
  // A value that is not taken.
  bool Other(std::string_view kind) {
    if (depth_ == 0) {
      problem_ = absl::StrCat("is ", kind, ", but JSON Lines has one object on each line");
    } else if (wanted_ != nullptr) {
      problem_ = absl::StrCat("the field '", wanted_ == &text_ ? fields_.text : fields_.prompt,
                              "' is ", kind, ", not a string");
    }
    return depth_ > 0 && wanted_ == nullptr;
  }

  const RecordFields& fields_;
  std::optional<std::string> prompt_;
  std::optional<std::string> text_;
  std::optional<std::string>* wanted_ = nullptr;  // Where the next value goes.
  int64_t depth_ = 0;
  std::string names_;
  std::string problem_;
};

absl::Status VisitLines(const std::string& path, const RecordFields& fields, std::string_view lines,
                        int64_t number, PassageVisitor visit) {
  RecordParser parser(fields);
  for (const std::string_view line : absl::StrSplit(lines, '\n')) {
    if (!absl::StripLeadingAsciiWhitespace(line).empty()) {
      if (const std::string problem = parser.Parse(line); !problem.empty()) {
        return absl::InvalidArgumentError(absl::StrCat(path, ": line ", number, ": ", problem));
      }
      RETURN_IF_ERROR(visit({.prompt = parser.prompt(), .text = parser.text(), .line = number}));
    }
    ++number;
  }
  return absl::OkStatus();
}

class JsonLinesReader final : public DocumentReader {
 public:
  JsonLinesReader(std::string path, TextStream stream, RecordFields fields)
      : path_(std::move(path)), stream_(std::move(stream)), fields_(std::move(fields)) {}

  absl::StatusOr<Chunk> Next() override {
    if (stream_.ended()) return Chunk();
    while (text_.size() < kMaxPassageBytes) {
      RETURN_IF_ERROR(stream_.Append(std::max(kChunkBytes, text_.size()), text_));
      const size_t cut = stream_.ended() ? text_.size() : text_.rfind('\n') + 1;
      if (cut == 0 && !stream_.ended()) continue;
      std::string lines = std::exchange(text_, text_.substr(cut));
      lines.resize(cut);
      const int64_t first = std::exchange(line_, line_ + std::ranges::count(lines, '\n'));
      return Chunk(
          [path = path_, fields = fields_, lines = std::move(lines), first](PassageVisitor visit) {
            return VisitLines(path, fields, lines, first, visit);
          });
    }
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s: line %d: is longer than %d MiB, the limit", path_, line_, kMaxPassageBytes >> 20));
  }

  int64_t position() const override { return stream_.position(); }

 private:
  std::string path_;
  TextStream stream_;
  RecordFields fields_;
  std::string text_;  // The start of a line.
  int64_t line_ = 1;
};

}  // namespace

absl::StatusOr<std::unique_ptr<DocumentReader>> OpenJsonLines(const std::string& path,
                                                              const RecordFields& fields) {
  ASSIGN_OR_RETURN(TextStream stream, TextStream::Open(path));
  return std::make_unique<JsonLinesReader>(path, std::move(stream), fields);
}

}  // namespace lockstep
