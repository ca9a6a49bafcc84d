// What processes signal and stream bytes with, in memory that they share and that starts as zeros.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

namespace lockstep {

inline constexpr size_t kCacheLine = 64;

// Wakes a sleeper, at the cost of a system call only if it has asked for that. To miss no change,
// arm it, look once more, and only then sleep. One thread may arm it for another that sleeps.
class alignas(kCacheLine) Bell {
 public:
  void Arm();
  void Disarm();
  // Does nothing unless it is armed.
  void Ring();
  // Until it has rung, which disarms it, or the time is up.
  void Sleep(std::optional<std::chrono::milliseconds> limit = std::nullopt);

 private:
  std::atomic<uint32_t> state_;
};

// A queue of bytes from one writer to one reader. Each has a Ring of its own over the same memory.
class Ring {
 public:
  struct Counters {
    alignas(kCacheLine) std::atomic<uint64_t> written;
    alignas(kCacheLine) std::atomic<uint64_t> read;
  };

  // The size of `bytes` is a multiple of kCacheLine.
  Ring(Counters& counters, std::span<std::byte> bytes) : counters_(&counters), bytes_(bytes) {}

  size_t capacity() const { return bytes_.size(); }

  // Each ends where the memory does, so there may be more once it has been used.
  std::span<std::byte> Writable() const;
  std::span<const std::byte> Readable() const;
  // Both round up to whole cache lines, so that every piece is aligned for any dtype.
  void Commit(size_t bytes) const;
  void Release(size_t bytes) const;

 private:
  Counters* counters_;
  std::span<std::byte> bytes_;
};

constexpr size_t WholeLines(size_t bytes) {
  return (bytes + kCacheLine - 1) / kCacheLine * kCacheLine;
}

}  // namespace lockstep
