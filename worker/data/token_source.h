// One source of a job as a flat array of tokens, whatever its format and tokenizer.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "common/corpus/cache_settings.h"
#include "common/corpus/token_reader.h"
#include "common/tokenizer/tokenizer.h"
#include "lockstep/v1/job.pb.h"

namespace lockstep {

// Errors name the file; the dataset adds the field.
class TokenSource {
 public:
  virtual ~TokenSource() = default;

  virtual int64_t size() const = 0;

  // Fills `tokens` from `position` on, and refuses an id that is not in the model's vocabulary.
  // Safe to call from several threads.
  virtual absl::Status Read(int64_t position, std::span<Token> tokens) const = 0;
};

// Opens the sources of one job, tokenizing those that need it. Its own errors name their field.
class SourceOpener {
 public:
  SourceOpener(const v1::JobSpec& job, TokenCacheSettings cache, std::stop_token stop);

  // `field` is that of the source's path.
  absl::StatusOr<std::unique_ptr<TokenSource>> Open(const std::string& field,
                                                    const v1::DataSource& source);

  // Loaded when it is first needed, since .bin files need none that Lockstep can read.
  absl::StatusOr<Tokenizer> tokenizer();

 private:
  const v1::DataSpec& data_;
  int vocabulary_;
  TokenCacheSettings cache_;
  std::stop_token stop_;
  std::optional<Tokenizer> tokenizer_;
};

// `status`, if it is an error, with `field: ` before its message.
absl::Status InField(std::string_view field, const absl::Status& status);

}  // namespace lockstep
