// A memory-mapped file that may shrink or fail under its reader without killing the process.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace lockstep {

// The first Open installs a handler for SIGBUS, which passes on every signal that a Read did not
// cause. Errors do not name the file; callers do.
class MappedFile {
 public:
  static absl::StatusOr<std::unique_ptr<MappedFile>> Open(const std::string& path);

  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  // In bytes, when it was opened.
  int64_t size() const { return size_; }

  // Safe to call from several threads.
  absl::Status Read(int64_t offset, std::span<uint8_t> bytes) const;

 private:
  explicit MappedFile(int descriptor) : descriptor_(descriptor) {}

  int descriptor_;
  void* data_ = nullptr;
  int64_t size_ = 0;
};

}  // namespace lockstep
