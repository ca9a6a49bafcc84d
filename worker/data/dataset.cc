#include "worker/data/dataset.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/hash.h"
#include "common/base/status_macros.h"
#include "worker/data/masking.h"
#include "worker/data/sample_order.h"
#include "worker/data/token_source.h"

namespace lockstep {
namespace {

// A source cut into samples, each of which shares its last token with the next.
struct Source {
  std::string field;
  std::unique_ptr<TokenSource> tokens;
  int64_t samples = 0;
};

// How many of a sample's tokens come from the source.
int64_t WindowOf(const v1::DataSpec& spec, const std::optional<Masking>& masking) {
  if (!masking) return spec.sequence_length();
  return spec.sequence_length() - std::ssize(masking->prefix()) - std::ssize(masking->suffix());
}

class PackedDataset final : public Dataset {
 public:
  PackedDataset(const v1::JobSpec& job, Split split, std::vector<Source> sources,
                std::optional<Masking> masking)
      : spec_(job.data()),
        split_(split),
        masking_(std::move(masking)),
        shuffle_key_(Hash(job.seed(), "data.shuffle")),
        mask_key_(Hash(job.seed(), split == Split::kTrain ? "data.mask" : "data.validation_mask")),
        sources_(std::move(sources)),
        mixture_(Weights(spec_)) {
    for (const Source& source : sources_) size_ += source.samples;
    if (split == Split::kValidation && spec_.max_validation_samples() > 0) {
      size_ = std::min<int64_t>(size_, spec_.max_validation_samples());
    }
  }

  int64_t size() const override { return size_; }

  absl::Status Read(int64_t index, std::span<int64_t> tokens,
                    std::span<int64_t> targets) const override {
    return ReadWithDocuments(index, tokens, targets, {});
  }

  absl::Status ReadWithDocuments(int64_t index, std::span<int64_t> tokens,
                                 std::span<int64_t> targets,
                                 std::span<int64_t> starts) const override {
    const int64_t length = spec_.sequence_length();
    if (std::ssize(tokens) != length || std::ssize(targets) != length ||
        (!starts.empty() && std::ssize(starts) != length)) {
      return absl::InvalidArgumentError(
          absl::StrFormat("a sample has %d tokens and targets, not %d and %d", length,
                          tokens.size(), targets.size()));
    }
    if (index < 0 || (split_ == Split::kValidation && index >= size_)) {
      return absl::OutOfRangeError(absl::StrCat("there is no sample ", index));
    }
    ASSIGN_OR_RETURN(
        const std::vector<Token> run,
        ReadRun(split_ == Split::kTrain ? LocateTraining(index) : LocateValidation(index)));
    for (int64_t i = 0; i < length; ++i) tokens[i] = run[i].id;
    for (int64_t i = 0, start = 0; i < std::ssize(starts); ++i) {
      if (run[i].starts_document) start = i;
      starts[i] = start;
    }
    if (masking_) {
      masking_->Apply(Hash(mask_key_, index), tokens, targets);
      return absl::OkStatus();
    }
    // Where documents are kept apart, one's last token has nothing to say about the next.
    const bool separate = SeparatesDocuments(spec_);
    for (int64_t i = 0; i < length; ++i) {
      const Token& next = run[i + 1];
      targets[i] = next.in_prompt || (separate && next.starts_document) ? kMaskedTarget : next.id;
    }
    return absl::OkStatus();
  }

 private:
  struct Location {
    const Source* source = nullptr;
    int64_t sample = 0;
  };

  static std::vector<double> Weights(const v1::DataSpec& spec) {
    std::vector<double> weights;
    for (const v1::DataSource& source : spec.train()) weights.push_back(source.weight());
    return weights;
  }

  // Each source runs through its own epochs, at the pace that its weight sets.
  Location LocateTraining(int64_t index) const {
    const Mixture::Pick pick = mixture_.At(index);
    const Source& source = sources_[pick.stream];
    const int64_t sample = pick.index % source.samples;
    if (!spec_.shuffle()) return {.source = &source, .sample = sample};
    const uint64_t epoch_key = Hash(Hash(shuffle_key_, pick.stream), pick.index / source.samples);
    return {.source = &source, .sample = Permute(epoch_key, source.samples, sample)};
  }

  Location LocateValidation(int64_t index) const {
    auto source = sources_.begin();
    for (; index >= source->samples; ++source) index -= source->samples;
    return {.source = &*source, .sample = index};
  }

  // The sample's tokens, and one more if each predicts the next.
  absl::StatusOr<std::vector<Token>> ReadRun(Location location) const {
    const int64_t window = WindowOf(spec_, masking_);
    std::vector<Token> run(spec_.sequence_length() + (masking_ ? 0 : 1));
    std::span<Token> own = run;
    if (masking_) {
      const auto token = [](TokenId id) { return Token{id}; };
      own = own.subspan(masking_->prefix().size(), window);
      std::ranges::transform(masking_->prefix(), run.data(), token);
      std::ranges::transform(masking_->suffix(), own.data() + window, token);
    }
    const Source& source = *location.source;
    RETURN_IF_ERROR(InField(source.field, source.tokens->Read(location.sample * window, own)));
    own.front().starts_document = false;  // The prefix belongs to it.
    return run;
  }

  v1::DataSpec spec_;
  Split split_;
  std::optional<Masking> masking_;
  uint64_t shuffle_key_;
  uint64_t mask_key_;
  std::vector<Source> sources_;
  Mixture mixture_;
  int64_t size_ = 0;
};

}  // namespace

absl::Status Dataset::ReadWithDocuments(int64_t index, std::span<int64_t> tokens,
                                        std::span<int64_t> targets,
                                        std::span<int64_t> starts) const {
  std::ranges::fill(starts, 0);
  return Read(index, tokens, targets);
}

absl::StatusOr<std::unique_ptr<Dataset>> Dataset::Open(const v1::JobSpec& job, Split split,
                                                       const TokenCacheSettings& cache,
                                                       const std::stop_token& stop) {
  const bool train = split == Split::kTrain;
  const auto& specs = train ? job.data().train() : job.data().validation();
  SourceOpener opener(job, cache, stop);
  std::optional<Masking> masking;
  if (job.model().has_bert() && !specs.empty()) {
    ASSIGN_OR_RETURN(const Tokenizer tokenizer, opener.tokenizer());
    ASSIGN_OR_RETURN(masking, Masking::Create(job, tokenizer));
  }
  const int64_t window = WindowOf(job.data(), masking);

  std::vector<Source> sources;
  for (const v1::DataSource& spec : specs) {
    std::string field =
        absl::StrFormat("data.%s[%d].path", train ? "train" : "validation", sources.size());
    ASSIGN_OR_RETURN(std::unique_ptr<TokenSource> tokens, opener.Open(field, spec));
    const int64_t size = tokens->size();
    if (size <= window) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%s: %s: is too short: it has %d tokens, and one sample of data.sequence_length %d "
          "takes %d",
          field, spec.path(), size, job.data().sequence_length(), window + 1));
    }
    sources.push_back({std::move(field), std::move(tokens), (size - 1) / window});
  }
  return std::make_unique<PackedDataset>(job, split, std::move(sources), std::move(masking));
}

}  // namespace lockstep
