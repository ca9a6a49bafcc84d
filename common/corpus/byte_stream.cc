#include "common/corpus/byte_stream.h"

#include <zlib.h>
#include <zstd.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/checkpoint/file_system.h"

namespace lockstep {
namespace {

constexpr size_t kInputBytes = 1 << 16;

class PlainStream final : public ByteStream {
 public:
  explicit PlainStream(InputFile file) : file_(std::move(file)) {}

  absl::StatusOr<size_t> Read(std::span<char> bytes) override {
    bytes = bytes.first(std::min<size_t>(bytes.size(), file_.size() - position_));
    RETURN_IF_ERROR(file_.ReadAt(position_, bytes));
    position_ += std::ssize(bytes);
    return bytes.size();
  }

  int64_t position() const override { return position_; }
  const std::string& path() const { return file_.path(); }

 private:
  InputFile file_;
  int64_t position_ = 0;
};

// Reads frame after frame, as `cat a.gz b.gz` and parallel compressors write them.
class CompressedStream : public ByteStream {
 public:
  explicit CompressedStream(InputFile file) : file_(std::move(file)) {}
  CompressedStream(const CompressedStream&) = delete;
  CompressedStream& operator=(const CompressedStream&) = delete;

  absl::StatusOr<size_t> Read(std::span<char> bytes) final {
    std::span<char> output = bytes;
    while (!output.empty()) {
      if (input_.empty()) {
        ASSIGN_OR_RETURN(const size_t count, file_.Read(buffer_));
        input_ = std::span(buffer_).first(count);
        if (count == 0 && frame_ended_) break;
      }
      const size_t before = input_.size() + output.size();
      const absl::StatusOr<bool> ended = Decompress(input_, output);
      if (!ended.ok()) return Damaged(file_.path(), ended.status().message());
      frame_ended_ = *ended;
      if (!frame_ended_ && input_.size() + output.size() == before) {
        return Damaged(file_.path(), "it is truncated: the compressed data does not end");
      }
    }
    return bytes.size() - output.size();
  }

  int64_t position() const final { return file_.position(); }

 private:
  // Advances both spans. Gives whether a frame has just ended.
  virtual absl::StatusOr<bool> Decompress(std::span<char>& input, std::span<char>& output) = 0;

  PlainStream file_;
  std::vector<char> buffer_ = std::vector<char>(kInputBytes);
  std::span<char> input_;
  bool frame_ended_ = false;
};

class GzipStream final : public CompressedStream {
 public:
  explicit GzipStream(InputFile file) : CompressedStream(std::move(file)) {
    constexpr int kGzipHeader = 16;
    if (inflateInit2(&stream_, kGzipHeader + MAX_WBITS) != Z_OK) throw std::bad_alloc();
  }
  ~GzipStream() override { inflateEnd(&stream_); }

 private:
  absl::StatusOr<bool> Decompress(std::span<char>& input, std::span<char>& output) override {
    stream_.next_in = reinterpret_cast<Bytef*>(input.data());
    stream_.avail_in = input.size();
    stream_.next_out = reinterpret_cast<Bytef*>(output.data());
    stream_.avail_out = output.size();
    const int result = inflate(&stream_, Z_NO_FLUSH);
    input = input.last(stream_.avail_in);
    output = output.last(stream_.avail_out);
    if (result == Z_STREAM_END) return inflateReset(&stream_) == Z_OK;
    if (result == Z_OK || result == Z_BUF_ERROR) return false;
    return absl::DataLossError(
        absl::StrCat("gzip: ", stream_.msg != nullptr ? stream_.msg : zError(result)));
  }

  z_stream stream_ = {};
};

class ZstdStream final : public CompressedStream {
 public:
  explicit ZstdStream(InputFile file) : CompressedStream(std::move(file)) {
    if (context_ == nullptr) throw std::bad_alloc();
    // Large dumps are made with `zstd --long=31`.
    ZSTD_DCtx_setParameter(context_, ZSTD_d_windowLogMax, 31);
  }
  ~ZstdStream() override { ZSTD_freeDCtx(context_); }

 private:
  absl::StatusOr<bool> Decompress(std::span<char>& input, std::span<char>& output) override {
    ZSTD_inBuffer from = {input.data(), input.size(), 0};
    ZSTD_outBuffer to = {output.data(), output.size(), 0};
    const size_t result = ZSTD_decompressStream(context_, &to, &from);
    input = input.subspan(from.pos);
    output = output.subspan(to.pos);
    if (ZSTD_isError(result) == 0) return result == 0;
    return absl::DataLossError(absl::StrCat("zstd: ", ZSTD_getErrorName(result)));
  }

  ZSTD_DCtx* context_ = ZSTD_createDCtx();
};

// Null if `start` is not that of a kind that people take for readable here.
const char* OtherArchive(std::string_view start) {
  if (start.starts_with("PK\3\4")) return "zip";
  if (start.starts_with("\3757zXZ")) return "xz";
  if (start.starts_with("BZh") && start.find("1AY&SY") == 4) return "bzip2";
  return nullptr;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ByteStream>> ByteStream::Open(const std::string& path,
                                                             bool decompress) {
  ASSIGN_OR_RETURN(InputFile file, InputFile::Open(path));
  std::string start(decompress ? std::min<int64_t>(file.size(), 10) : 0, '\0');
  RETURN_IF_ERROR(file.ReadAt(0, start));
  if (start.starts_with("\x1f\x8b")) return std::make_unique<GzipStream>(std::move(file));
  // pzstd starts with a frame that is to be skipped.
  if (start.starts_with("\x28\xb5\x2f\xfd") || start.starts_with("\x50\x2a\x4d\x18")) {
    return std::make_unique<ZstdStream>(std::move(file));
  }
  if (const char* kind = OtherArchive(start)) {
    return absl::InvalidArgumentError(
        absl::StrCat(path, ": is a ", kind, " file; unpack it, or compress it with gzip or zstd"));
  }
  return std::make_unique<PlainStream>(std::move(file));
}

}  // namespace lockstep
