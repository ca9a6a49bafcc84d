#include "worker/data/token_source.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "common/base/status_macros.h"
#include "worker/data/mapped_file.h"

namespace lockstep {
namespace {

class ByteSource final : public TokenSource {
 public:
  explicit ByteSource(std::unique_ptr<MappedFile> file) : file_(std::move(file)) {}

  int64_t size() const override { return file_->size(); }

  absl::Status Read(int64_t position, std::span<int64_t> tokens) const override {
    std::vector<uint8_t> bytes(tokens.size());
    RETURN_IF_ERROR(file_->Read(position, bytes));
    std::ranges::copy(bytes, tokens.begin());
    return absl::OkStatus();
  }

 private:
  std::unique_ptr<MappedFile> file_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<TokenSource>> OpenByteSource(const std::string& path) {
  ASSIGN_OR_RETURN(std::unique_ptr<MappedFile> file, MappedFile::Open(path));
  return std::make_unique<ByteSource>(std::move(file));
}

}  // namespace lockstep
