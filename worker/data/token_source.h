// One source of a job as a flat array of token ids, whatever its format and tokenizer.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace lockstep {

// Errors name neither the field nor the file; the dataset adds both.
class TokenSource {
 public:
  virtual ~TokenSource() = default;

  virtual int64_t size() const = 0;

  // Fills `tokens` from `position` on. Safe to call from several threads.
  virtual absl::Status Read(int64_t position, std::span<int64_t> tokens) const = 0;
};

// A file's bytes, with nothing added or removed.
absl::StatusOr<std::unique_ptr<TokenSource>> OpenByteSource(const std::string& path);

}  // namespace lockstep
