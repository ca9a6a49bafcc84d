#include "worker/data/token_source.h"

#include <unistd.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/log.h"
#include "common/base/status_macros.h"
#include "common/corpus/token_cache.h"
#include "common/job/job.h"

namespace lockstep {
namespace {

using SourceOr = absl::StatusOr<std::unique_ptr<TokenSource>>;

absl::Status BeyondVocabulary(std::string_view place, int64_t id, int64_t position,
                              int vocabulary) {
  return absl::InvalidArgumentError(
      absl::StrFormat("%s: token id %d at position %d is beyond the model's vocab_size of %d",
                      place, id, position, vocabulary));
}

absl::Status CheckIds(std::string_view path, int64_t position, std::span<const Token> tokens,
                      int vocabulary) {
  const auto bad = std::ranges::find_if(
      tokens, [&](const Token& token) { return token.id < 0 || token.id >= vocabulary; });
  if (bad == tokens.end()) return absl::OkStatus();
  return BeyondVocabulary(path, bad->id, position + (bad - tokens.begin()), vocabulary);
}

// A file's bytes, with nothing added or removed.
class ByteSource final : public TokenSource {
 public:
  ByteSource(InputFile file, int vocabulary) : file_(std::move(file)), vocabulary_(vocabulary) {}

  int64_t size() const override { return file_.size(); }

  absl::Status Read(int64_t position, std::span<Token> tokens) const override {
    std::vector<char> bytes(tokens.size());
    RETURN_IF_ERROR(file_.ReadAt(position, bytes));
    for (size_t i = 0; i < bytes.size(); ++i) tokens[i] = {static_cast<uint8_t>(bytes[i])};
    return CheckIds(file_.path(), position, tokens, vocabulary_);
  }

 private:
  InputFile file_;
  int vocabulary_;
};

// Megatron pairs, one after another.
class PairSource final : public TokenSource {
 public:
  explicit PairSource(int vocabulary) : vocabulary_(vocabulary) {}

  void Add(TokenReader pair) {
    starts_.push_back(size() + pair.size());
    pairs_.push_back(std::move(pair));
  }

  int64_t size() const override { return starts_.back(); }

  absl::Status Read(int64_t position, std::span<Token> tokens) const override {
    while (!tokens.empty()) {
      const size_t index = std::ranges::upper_bound(starts_, position) - starts_.begin() - 1;
      const TokenReader& pair = pairs_.at(index);
      const int64_t within = position - starts_[index];
      const std::span part = tokens.first(std::min(pair.size() - within, std::ssize(tokens)));
      RETURN_IF_ERROR(pair.Read(within, part));
      RETURN_IF_ERROR(CheckIds(pair.path(), within, part, vocabulary_));
      tokens = tokens.subspan(part.size());
      position += std::ssize(part);
    }
    return absl::OkStatus();
  }

 private:
  int vocabulary_;
  std::vector<TokenReader> pairs_;
  std::vector<int64_t> starts_ = {0};  // One more than there are pairs.
};

bool IsPair(const SourceFile& file) { return file.format == SourceFormat::kMegatron; }

SourceOr OpenPairs(const std::string& path, const std::vector<SourceFile>& files, int vocabulary) {
  auto source = std::make_unique<PairSource>(vocabulary);
  for (const SourceFile& file : files) {
    if (!IsPair(file)) {
      return absl::InvalidArgumentError(
          absl::StrCat(path, ": has both .bin/.idx files and text, such as ", file.path,
                       "; choose one kind with a pattern or a format"));
    }
    ASSIGN_OR_RETURN(TokenReader pair, TokenReader::Open(file.path));
    source->Add(std::move(pair));
  }
  return source;
}

SourceOr OpenBytes(const std::string& path, int vocabulary) {
  ASSIGN_OR_RETURN(InputFile file, InputFile::Open(path));
  return std::make_unique<ByteSource>(std::move(file), vocabulary);
}

SourceOr OpenCached(const TokenCacheSettings& cache, const CacheRequest& request, int vocabulary,
                    const std::stop_token& stop) {
  ASSIGN_OR_RETURN(CacheEntry entry, CachedTokens(cache, request, stop));
  const TokenSummary& summary = entry.summary;
  if (entry.fresh && cache.progress_fd >= 0) {
    Log(absl::StrCat("tokenized ", request.source.path, ": ", DescribeSummary(summary)));
  }
  // Better now than when a sample reaches it, and with the place in the text.
  if (summary.largest_id >= vocabulary) {
    return BeyondVocabulary(summary.largest_id_source, summary.largest_id,
                            summary.largest_id_position, vocabulary);
  }
  auto source = std::make_unique<PairSource>(vocabulary);
  source->Add(std::move(entry.tokens));
  return source;
}

// Names that need not mean a format, and that `bytes` has always taken as they are.
bool HasDoubtfulName(const SourceSpec& source) {
  const std::string& path = source.path;
  if (!source.format.empty() || source.names_fields() || access(path.c_str(), F_OK) != 0) {
    return false;
  }
  return path.ends_with(".json") ||
         (path.ends_with(".bin") &&
          access((path.substr(0, path.size() - 4) + ".idx").c_str(), F_OK) != 0);
}

}  // namespace

absl::Status InField(std::string_view field, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(field, ": ", status.message())};
}

SourceOpener::SourceOpener(const v1::JobSpec& job, TokenCacheSettings cache, std::stop_token stop)
    : data_(job.data()),
      vocabulary_(VocabularySize(job.model())),
      cache_(std::move(cache)),
      stop_(std::move(stop)) {
  if (!data_.cache_directory().empty()) cache_.folder = data_.cache_directory();
}

absl::StatusOr<Tokenizer> SourceOpener::tokenizer() {
  if (tokenizer_) return *tokenizer_;
  absl::StatusOr<Tokenizer> loaded = Tokenizer::Load(data_.tokenizer());
  RETURN_IF_ERROR(InField("data.tokenizer", loaded.status()));
  return tokenizer_.emplace(*std::move(loaded));
}

SourceOr SourceOpener::Open(const std::string& field, const v1::DataSource& source) {
  const auto in_field = [&](SourceOr result) -> SourceOr {
    RETURN_IF_ERROR(InField(field, result.status()));
    return result;
  };
  const bool bytes = data_.tokenizer() == kBytesTokenizer;
  SourceSpec spec = {source.path(), source.format(), source.text_field(), source.prompt_field(),
                     source.completion_field()};
  if (bytes && HasDoubtfulName(spec)) {
    spec.format = "text";
    if (cache_.progress_fd >= 0) {
      Log(absl::StrCat("warning: ", field, ": ", spec.path, " is read as plain bytes; ",
                       spec.path.ends_with(".bin") ? "tokens would need an .idx beside it"
                                                   : "`format: jsonl` would read its records"));
    }
  }
  absl::StatusOr<std::vector<SourceFile>> files = ListSource(spec);
  if (!files.ok()) return in_field(files.status());
  if (std::ranges::any_of(*files, IsPair)) {
    return in_field(OpenPairs(spec.path, *files, vocabulary_));
  }
  if (const SourceFile& file = files->front();
      bytes && files->size() == 1 && file.format == SourceFormat::kText &&
      !HasCompressedName(file.path) && data_.end_token().empty()) {
    return in_field(OpenBytes(file.path, vocabulary_));
  }

  ASSIGN_OR_RETURN(const Tokenizer loaded, tokenizer());
  absl::StatusOr<Packing> packing =
      PackingFor(loaded, data_.has_end_token() ? std::optional(data_.end_token()) : std::nullopt);
  RETURN_IF_ERROR(InField("data.end_token", packing.status()));
  return in_field(OpenCached(cache_,
                             {std::move(spec), *std::move(files), data_.tokenizer(),
                              loaded.fingerprint(), *std::move(packing)},
                             vocabulary_, stop_));
}

}  // namespace lockstep
