#include "common/corpus/token_writer.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <utility>

#include "absl/functional/function_ref.h"
#include "common/base/status_macros.h"

namespace lockstep {
namespace {

// Megatron's choice.
constexpr int kNarrowVocabulary = 65'500;
// A longer document goes on in another sequence.
constexpr int32_t kMaxSequenceLength = 1 << 30;
constexpr size_t kBufferBytes = 1 << 18;

}  // namespace

// Has a temporary name, and is removed, unless it is committed.
class TokenWriter::File {
 public:
  static absl::StatusOr<std::unique_ptr<File>> Create(const std::string& path) {
    const std::string partial = path + ".partial";
    const int fd = open(partial.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (fd < 0) return absl::ErrnoToStatus(errno, path + ": cannot be written");
    if (flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      close(fd);
      return absl::FailedPreconditionError(path + ": another process is writing it");
    }
    std::FILE* stream = fdopen(fd, "w+");
    if (stream == nullptr) throw std::bad_alloc();
    auto file = std::make_unique<File>(path, stream);
    RETURN_IF_ERROR(file->Check(ftruncate(fd, 0) == 0));
    return file;
  }

  File(std::string path, std::FILE* stream) : path_(std::move(path)), stream_(stream) {
    (void)std::setvbuf(stream_, buffer_.data(), _IOFBF, buffer_.size());
  }
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() {
    if (!committed_) unlink((path_ + ".partial").c_str());
    (void)std::fclose(stream_);
  }

  template <typename T>
  absl::Status Write(const T* values, size_t count = 1) {
    return Check(fwrite_unlocked(values, sizeof(T), count, stream_) == count);
  }

  absl::Status ForEachRow(absl::FunctionRef<absl::Status(const Sequence&)> visit) {
    RETURN_IF_ERROR(Check(std::fseek(stream_, 0, SEEK_SET) == 0));
    for (Sequence row; fread_unlocked(&row, sizeof(row), 1, stream_) == 1;) {
      RETURN_IF_ERROR(visit(row));
    }
    return Check(std::ferror(stream_) == 0);
  }

  absl::Status Sync() { return Check(std::fflush(stream_) == 0 && fsync(fileno(stream_)) == 0); }
  absl::Status RemoveOlder() { return Check(unlink(path_.c_str()) == 0 || errno == ENOENT); }
  absl::Status Commit() {
    committed_ = std::rename((path_ + ".partial").c_str(), path_.c_str()) == 0;
    return Check(committed_);
  }

 private:
  absl::Status Check(bool succeeded) const {
    return succeeded ? absl::OkStatus() : absl::ErrnoToStatus(errno, path_ + ": cannot be written");
  }

  std::string path_;
  std::FILE* stream_;
  std::vector<char> buffer_ = std::vector<char>(kBufferBytes);
  bool committed_ = false;
};

TokenWriter::TokenWriter(std::string prefix, TokenType type)
    : prefix_(std::move(prefix)), type_(type) {}

TokenWriter::~TokenWriter() = default;

absl::StatusOr<std::unique_ptr<TokenWriter>> TokenWriter::Create(const std::string& prefix,
                                                                 int vocabulary) {
  std::error_code reported_by_create;
  std::filesystem::create_directories(std::filesystem::path(prefix).parent_path(),
                                      reported_by_create);
  std::unique_ptr<TokenWriter> writer(new TokenWriter(
      prefix, vocabulary < kNarrowVocabulary ? TokenType::kUint16 : TokenType::kInt32));
  ASSIGN_OR_RETURN(writer->bin_, File::Create(prefix + ".bin"));
  ASSIGN_OR_RETURN(writer->rows_, File::Create(prefix + ".rows"));
  return writer;
}

absl::Status TokenWriter::Append(std::span<const int32_t> ids, bool prompt) {
  const uint8_t mode = prompt ? kPromptMode : 0;
  while (!ids.empty()) {
    if (current_.length == kMaxSequenceLength || (current_.length > 0 && current_.mode != mode)) {
      RETURN_IF_ERROR(EndSequence());
    }
    const auto part = ids.first(std::min<size_t>(ids.size(), kMaxSequenceLength - current_.length));
    if (type_ == TokenType::kUint16) {
      narrow_ids_.assign(part.begin(), part.end());
      RETURN_IF_ERROR(bin_->Write(narrow_ids_.data(), part.size()));
    } else {
      RETURN_IF_ERROR(bin_->Write(part.data(), part.size()));
    }
    current_.length += static_cast<int32_t>(part.size());
    current_.mode = mode;
    has_prompts_ |= prompt;
    ids = ids.subspan(part.size());
  }
  return absl::OkStatus();
}

absl::Status TokenWriter::EndDocument() {
  current_.ends_document = true;
  ++documents_;
  return EndSequence();
}

absl::Status TokenWriter::EndSequence() {
  ++sequences_;
  const Sequence row = std::exchange(current_, {});
  return rows_->Write(&row);
}

absl::Status TokenWriter::WriteIndex(File& idx) {
  const IndexHeader header = {
      .type = type_, .sequences = sequences_, .document_entries = documents_ + 1};
  RETURN_IF_ERROR(idx.Write(&header));
  RETURN_IF_ERROR(rows_->ForEachRow([&](const Sequence& row) { return idx.Write(&row.length); }));

  const int64_t width = type_ == TokenType::kUint16 ? 2 : 4;
  int64_t end = 0;
  RETURN_IF_ERROR(rows_->ForEachRow([&](const Sequence& row) {
    const int64_t offset = std::exchange(end, end + row.length * width);
    return idx.Write(&offset);
  }));

  int64_t sequence = 0;
  RETURN_IF_ERROR(idx.Write(&sequence));
  RETURN_IF_ERROR(rows_->ForEachRow([&](const Sequence& row) {
    ++sequence;
    return row.ends_document ? idx.Write(&sequence) : absl::OkStatus();
  }));

  if (!has_prompts_) return absl::OkStatus();
  return rows_->ForEachRow([&](const Sequence& row) { return idx.Write(&row.mode); });
}

absl::Status TokenWriter::Finish() {
  ASSIGN_OR_RETURN(const std::unique_ptr<File> idx, File::Create(prefix_ + ".idx"));
  RETURN_IF_ERROR(WriteIndex(*idx));
  RETURN_IF_ERROR(bin_->Sync());
  RETURN_IF_ERROR(idx->Sync());
  // A crash must not leave the old index beside the new tokens.
  RETURN_IF_ERROR(idx->RemoveOlder());
  RETURN_IF_ERROR(bin_->Commit());
  return idx->Commit();
}

}  // namespace lockstep
