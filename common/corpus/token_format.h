// The layout of Megatron's indexed datasets. PREFIX.bin holds token ids and nothing else.
// PREFIX.idx has the header below, then each sequence's length (int32), each one's byte offset
// (int64), the first sequence of each document followed by the number of sequences (int64), and
// optionally each sequence's mode (one byte).
#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace lockstep {

static_assert(std::endian::native == std::endian::little);

enum class TokenType : uint8_t {
  kUint8 = 1,
  kInt8 = 2,
  kInt16 = 3,
  kInt32 = 4,
  kInt64 = 5,
  kUint16 = 8,
};

struct [[gnu::packed]] IndexHeader {
  std::array<char, 9> magic = {'M', 'M', 'I', 'D', 'I', 'D', 'X', 0, 0};
  uint64_t version = 1;
  TokenType type = TokenType::kUint16;
  uint64_t sequences = 0;
  uint64_t document_entries = 0;
};
static_assert(sizeof(IndexHeader) == 34);

// Ours. Megatron's own modes, for images, are small numbers.
inline constexpr uint8_t kPromptMode = 'P';

}  // namespace lockstep
