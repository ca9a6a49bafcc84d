// CRC32C, whole and by block. Blocks let a reader verify just the part of a file that it reads.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace lockstep {

// Part of the format.
inline constexpr int64_t kChecksumBlock = int64_t{64} << 10;

constexpr int64_t NumBlocks(int64_t bytes) { return (bytes + kChecksumBlock - 1) / kChecksumBlock; }

uint32_t Checksum(std::string_view bytes);

// One for each block; the last block may be short.
std::vector<uint32_t> BlockChecksums(std::string_view bytes);

}  // namespace lockstep
