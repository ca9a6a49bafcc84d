#include "worker/data/dataset.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/hash.h"
#include "common/base/status_macros.h"
#include "common/job/job.h"
#include "worker/data/sample_order.h"
#include "worker/data/token_source.h"

namespace lockstep {
namespace {

// A source cut into samples, each of which shares its last token with the next.
struct Source {
  std::string label;  // The field and the file.
  std::unique_ptr<TokenSource> tokens;
  int64_t samples = 0;
};

absl::Status Labelled(const std::string& label, const absl::Status& status) {
  return {status.code(), absl::StrCat(label, ": ", status.message())};
}

absl::StatusOr<Source> OpenSource(const std::string& field, const std::string& path,
                                  int sequence_length) {
  std::string label = absl::StrCat(field, ": ", path);
  absl::StatusOr<std::unique_ptr<TokenSource>> tokens = OpenByteSource(path);
  if (!tokens.ok()) return Labelled(label, tokens.status());
  const int64_t size = (*tokens)->size();
  if (size <= sequence_length) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s: is too short: it has %d tokens, and one sample of data.sequence_length %d takes %d",
        label, size, sequence_length, sequence_length + 1));
  }
  return Source{.label = std::move(label),
                .tokens = *std::move(tokens),
                .samples = (size - 1) / sequence_length};
}

class PackedDataset final : public Dataset {
 public:
  PackedDataset(const v1::JobSpec& job, Split split, std::vector<Source> sources)
      : spec_(job.data()),
        split_(split),
        masked_(job.model().has_bert()),
        vocabulary_(VocabularySize(job.model())),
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
    const int64_t length = spec_.sequence_length();
    if (std::ssize(tokens) != length || std::ssize(targets) != length) {
      return absl::InvalidArgumentError(
          absl::StrFormat("a sample has %d tokens and targets, not %d and %d", length,
                          tokens.size(), targets.size()));
    }
    if (index < 0 || (split_ == Split::kValidation && index >= size_)) {
      return absl::OutOfRangeError(absl::StrCat("there is no sample ", index));
    }
    const auto [source, sample] =
        split_ == Split::kTrain ? LocateTraining(index) : LocateValidation(index);
    RETURN_IF_ERROR(ReadTokens(*source, sample * length, tokens));
    if (!masked_) return ReadTokens(*source, sample * length + 1, targets);
    Mask(index, tokens, targets);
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

  absl::Status ReadTokens(const Source& source, int64_t position, std::span<int64_t> tokens) const {
    if (const absl::Status read = source.tokens->Read(position, tokens); !read.ok()) {
      return Labelled(source.label, read);
    }
    const auto bad = std::ranges::find_if(tokens, [&](int64_t id) { return id >= vocabulary_; });
    if (bad == tokens.end()) return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrFormat("%s: token id %d at position %d is beyond the model's vocab_size of %d",
                        source.label, *bad, position + (bad - tokens.begin()), vocabulary_));
  }

  // BERT's rule: of the tokens to predict, 80% are hidden, 10% replaced and 10% left as they are.
  void Mask(int64_t index, std::span<int64_t> tokens, std::span<int64_t> targets) const {
    const uint64_t sample_key = Hash(mask_key_, index);
    for (size_t position = 0; position < tokens.size(); ++position) {
      const uint64_t key = Hash(sample_key, position);
      const bool chosen = ToUnitInterval(Hash(key, 0)) < spec_.mask_probability();
      targets[position] = chosen ? tokens[position] : kMaskedTarget;
      if (!chosen) continue;
      const double fate = ToUnitInterval(Hash(key, 1));
      if (fate < 0.8) {
        tokens[position] = spec_.mask_token_id();
      } else if (fate < 0.9) {
        tokens[position] = static_cast<int64_t>(Hash(key, 2) % vocabulary_);
      }
    }
  }

  v1::DataSpec spec_;
  Split split_;
  bool masked_;
  int vocabulary_;
  uint64_t shuffle_key_;
  uint64_t mask_key_;
  std::vector<Source> sources_;
  Mixture mixture_;
  int64_t size_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Dataset>> Dataset::Open(const v1::JobSpec& job, Split split) {
  const bool train = split == Split::kTrain;
  std::vector<Source> sources;
  for (const v1::DataSource& spec : train ? job.data().train() : job.data().validation()) {
    const std::string field =
        absl::StrFormat("data.%s[%d].path", train ? "train" : "validation", sources.size());
    ASSIGN_OR_RETURN(Source source, OpenSource(field, spec.path(), job.data().sequence_length()));
    sources.push_back(std::move(source));
  }
  return std::make_unique<PackedDataset>(job, split, std::move(sources));
}

}  // namespace lockstep
