#include "common/checkpoint/checksum.h"

#include <nmmintrin.h>

#include <array>
#include <cstring>

#include "absl/crc/crc32c.h"

namespace lockstep {
namespace {

// Packaged builds of Abseil do not use the processor's CRC instruction, and would take longer to
// verify a checkpoint than to read it. Several blocks at once hide the instruction's latency.
template <size_t kLanes>
[[gnu::target("sse4.2")]] void ConsumeWholeBlocks(std::string_view& bytes,
                                                  std::vector<uint32_t>& checksums) {
  constexpr size_t kBlock = kChecksumBlock;
  for (; bytes.size() >= kLanes * kBlock; bytes.remove_prefix(kLanes * kBlock)) {
    std::array<uint64_t, kLanes> lanes;
    lanes.fill(0xffffffff);
    for (size_t at = 0; at < kBlock; at += sizeof(uint64_t)) {
#pragma GCC unroll 4
      for (size_t lane = 0; lane < kLanes; ++lane) {
        uint64_t word = 0;
        std::memcpy(&word, &bytes[lane * kBlock + at], sizeof(word));
        lanes[lane] = _mm_crc32_u64(lanes[lane], word);
      }
    }
    for (const uint64_t lane : lanes) checksums.push_back(~static_cast<uint32_t>(lane));
  }
}

}  // namespace

uint32_t Checksum(std::string_view bytes) {
  return static_cast<uint32_t>(absl::ComputeCrc32c(bytes));
}

std::vector<uint32_t> BlockChecksums(std::string_view bytes) {
  std::vector<uint32_t> checksums;
  if (__builtin_cpu_supports("sse4.2")) {
    ConsumeWholeBlocks<4>(bytes, checksums);
    ConsumeWholeBlocks<1>(bytes, checksums);
  }
  for (size_t at = 0; at < bytes.size(); at += kChecksumBlock) {
    checksums.push_back(Checksum(bytes.substr(at, kChecksumBlock)));
  }
  return checksums;
}

}  // namespace lockstep
