// Reads a Megatron .bin/.idx pair as one flat array of tokens, in memory that does not grow with
// it.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/checkpoint/file_system.h"
#include "common/corpus/token_format.h"

namespace lockstep {

struct Token {
  int64_t id = 0;
  bool starts_document = false;
  bool in_prompt = false;
};

// Errors name the file.
class TokenReader {
 public:
  // Checks all of the index, against itself and against the size of the .bin.
  static absl::StatusOr<TokenReader> Open(const std::string& prefix);

  const std::string& path() const { return bin_.path(); }
  int64_t size() const { return size_; }

  // Fills `tokens` from `position` on. Thread-safe.
  absl::Status Read(int64_t position, std::span<Token> tokens) const;

 private:
  // Where a search through the index can start.
  struct Landmark {
    int64_t position = 0;
    int64_t sequence = 0;
    int64_t document_entry = 0;  // The first that is not before `sequence`.
  };
  struct Index;

  TokenReader(InputFile idx, InputFile bin) : idx_(std::move(idx)), bin_(std::move(bin)) {}

  absl::Status ReadHeader();
  absl::Status Scan();
  absl::Status ReadIds(int64_t offset, std::span<Token> tokens) const;

  InputFile idx_;
  InputFile bin_;
  IndexHeader header_;
  bool has_modes_ = false;
  int64_t size_ = 0;
  std::vector<Landmark> landmarks_;
};

}  // namespace lockstep
