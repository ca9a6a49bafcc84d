// BERT's task: which tokens of a sample are to be predicted, and what stands in their place.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/tokenizer/tokenizer.h"
#include "lockstep/v1/job.pb.h"

namespace lockstep {

class Masking {
 public:
  // `job` is resolved. Errors name the field.
  static absl::StatusOr<Masking> Create(const v1::JobSpec& job, const Tokenizer& tokenizer);

  // What each sample starts and ends with, such as `[CLS]` and `[SEP]`.
  std::span<const TokenId> prefix() const { return prefix_; }
  std::span<const TokenId> suffix() const { return suffix_; }

  // Of the tokens to predict, 80% are hidden, 10% replaced and 10% left as they are. Special tokens
  // are never among them. The choice is a function of `key`.
  void Apply(uint64_t key, std::span<int64_t> tokens, std::span<int64_t> targets) const;

 private:
  double probability_ = 0;
  TokenId mask_ = 0;
  std::vector<bool> special_;  // For each id of the model.
  std::vector<TokenId> prefix_;
  std::vector<TokenId> suffix_;
};

}  // namespace lockstep
