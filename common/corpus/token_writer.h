// Writes a Megatron .bin/.idx pair, in memory that does not grow with it.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/corpus/token_format.h"

namespace lockstep {

// An older pair stays as it is until Finish, and a writer that is dropped leaves nothing behind.
// Errors name the file.
class TokenWriter {
 public:
  // Fails while another writer has the same prefix.
  static absl::StatusOr<std::unique_ptr<TokenWriter>> Create(const std::string& prefix,
                                                             int vocabulary);
  ~TokenWriter();

  TokenType type() const { return type_; }

  // Adds to the current document, or starts one.
  absl::Status Append(std::span<const int32_t> ids, bool prompt = false);
  absl::Status EndDocument();
  absl::Status Finish();

 private:
  class File;
  // What the index says of a sequence.
  struct Sequence {
    int32_t length = 0;
    uint8_t mode = 0;
    bool ends_document = false;
    uint16_t padding = 0;
  };

  TokenWriter(std::string prefix, TokenType type);

  absl::Status EndSequence();
  absl::Status WriteIndex(File& idx);

  std::string prefix_;
  TokenType type_;
  std::unique_ptr<File> bin_;
  // The index is by column, so its rows wait here until their number is known.
  std::unique_ptr<File> rows_;
  std::vector<uint16_t> narrow_ids_;
  Sequence current_;
  uint64_t sequences_ = 0;
  uint64_t documents_ = 0;
  bool has_prompts_ = false;
};

}  // namespace lockstep
