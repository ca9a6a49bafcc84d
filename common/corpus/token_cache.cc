#include "common/corpus/token_cache.h"

#include <unistd.h>

#include <array>
#include <filesystem>
#include <memory>
#include <random>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/hash.h"
#include "common/base/progress.h"
#include "common/base/status_macros.h"
#include "common/checkpoint/file_system.h"
#include "common/corpus/cache_lock.h"
#include "common/corpus/tokenize_child.h"

namespace lockstep {
namespace {

constexpr auto kLockInterval = std::chrono::milliseconds(50);
constexpr int64_t kMaxManifestBytes = 1 << 16;

std::string RecipeOf(const CacheRequest& request) {
  const auto& [path, format, text, prompt, completion] = request.source;
  const auto& [before, after_record, after_text] = request.packing;
  uint64_t hash = kTokenFormatVersion;
  for (const std::string& part :
       {path, format, text, prompt, completion, request.tokenizer_fingerprint,
        absl::StrJoin(before, ","), absl::StrJoin(after_record, ","),
        absl::StrJoin(after_text, ",")}) {
    hash = Hash(hash, part);
  }
  return absl::StrFormat("%016x", hash);
}

std::string StateOf(const std::vector<SourceFile>& files) {
  uint64_t hash = 0;
  for (const SourceFile& file : files) {
    hash = Hash(Hash(Hash(Hash(hash, file.path), file.size), file.modified), file.changed);
  }
  return absl::StrFormat("%016x", hash);
}

std::string HostName() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

void Remove(const std::string& path) {
  std::error_code ignored;
  std::filesystem::remove_all(path, ignored);
}

absl::Status WriteFile(const std::string& path, std::string_view text) {
  ASSIGN_OR_RETURN(const std::unique_ptr<OutputFile> file, FileSystem::Local().Create(path));
  RETURN_IF_ERROR(file->WriteAt(0, text));
  return file->Sync();
}

absl::Status Unusable(const absl::Status& cause) {
  return {cause.code(), absl::StrCat("the token cache is unusable: ", cause.message(),
                                     "; data.cache_directory chooses another folder")};
}

class EntryMaker {
 public:
  EntryMaker(const TokenCacheSettings& settings, const CacheRequest& request,
             const std::stop_token& stop)
      : settings_(settings), request_(request), stop_(stop) {}

  absl::StatusOr<CacheEntry> Get() {
    for (; !stop_.stop_requested(); std::this_thread::sleep_for(kLockInterval)) {
      // Without the lock, so that a full cache may be read-only.
      if (absl::StatusOr<CacheEntry> entry = OpenCacheEntry(entry_); entry.ok()) return entry;
      std::error_code error;
      std::filesystem::create_directories(recipe_, error);
      if (error) return Unusable(absl::ErrnoToStatus(error.value(), "cannot create " + recipe_));
      const absl::StatusOr<bool> locked = lock_.TryAcquire();
      if (!locked.ok()) return Unusable(locked.status());
      if (!*locked) continue;

      if (absl::StatusOr<CacheEntry> entry = OpenCacheEntry(entry_); entry.ok()) return entry;
      RemoveLeftovers();
      const absl::Status made = Make();
      if (!made.ok() && !lock_.Renew()) continue;
      RETURN_IF_ERROR(made);
      ASSIGN_OR_RETURN(CacheEntry entry, OpenCacheEntry(entry_));
      entry.fresh = true;
      return entry;
    }
    return Stopped();
  }

 private:
  absl::Status Stopped() const {
    return absl::CancelledError(request_.source.path + ": tokenizing was stopped");
  }

  // Another host may have its own copy of the files, with other times, under the same path.
  void RemoveLeftovers() const {
    for (const std::string& name : ListFolder(recipe_).value_or(std::vector<std::string>())) {
      const std::string path = absl::StrCat(recipe_, "/", name);
      const std::string state = name.substr(0, name.find('.'));
      if (state == state_) {
        if (!name.ends_with(".lock")) Remove(path);
      } else if (ReadWholeFile(path + "/host", kMaxManifestBytes).value_or("") == HostName()) {
        Remove(path);
        Remove(absl::StrCat(recipe_, "/", state, ".lock"));
      }
    }
  }

  absl::Status Make() {
    const std::string partial = absl::StrFormat("%s.%08x.partial", entry_, std::random_device()());
    const absl::Cleanup remove = [&] { Remove(partial); };
    absl::Status begun = FileSystem::Local().MakeFolder(partial);
    if (begun.ok()) begun = WriteFile(partial + "/host", HostName());
    if (!begun.ok()) return Unusable(begun);

    ASSIGN_OR_RETURN(const TokenSummary summary, Tokenize(partial + "/tokens"));
    RETURN_IF_ERROR(CheckUnchanged());
    if (summary.tokenizer_fingerprint != request_.tokenizer_fingerprint) {
      return absl::AbortedError(request_.tokenizer + ": changed while it was in use");
    }
    RETURN_IF_ERROR(WriteFile(partial + "/manifest.json", SummaryToJson(summary) + "\n"));
    return FileSystem::Local().Rename(partial, entry_);
  }

  absl::StatusOr<TokenSummary> Tokenize(const std::string& prefix) {
    int64_t total = 0;
    for (const SourceFile& file : request_.files) total += file.size;
    ProgressBar bar("Tokenizing " + request_.source.path, total, settings_.progress_fd);
    return TokenizeInChild(
        {settings_.program, request_.source, request_.tokenizer, request_.packing, prefix},
        [&](int64_t bytes) {
          bar.Set(bytes);
          return stop_.stop_requested() || !lock_.Renew() ? Stopped() : absl::OkStatus();
        });
  }

  absl::Status CheckUnchanged() const {
    ASSIGN_OR_RETURN(const std::vector<SourceFile> files, ListSource(request_.source));
    if (files == request_.files) return absl::OkStatus();
    return absl::AbortedError(request_.source.path + ": changed while it was being tokenized");
  }

  const TokenCacheSettings& settings_;
  const CacheRequest& request_;
  const std::stop_token& stop_;
  const std::string recipe_ = absl::StrCat(settings_.folder, "/", RecipeOf(request_));
  const std::string state_ = StateOf(request_.files);
  const std::string entry_ = absl::StrCat(recipe_, "/", state_);
  CacheLock lock_{entry_ + ".lock", settings_.patience};
};

}  // namespace

absl::StatusOr<CacheEntry> OpenCacheEntry(const std::string& folder) {
  const std::string manifest = folder + "/manifest.json";
  ASSIGN_OR_RETURN(const std::string json, ReadWholeFile(manifest, kMaxManifestBytes));
  absl::StatusOr<TokenSummary> summary = SummaryFromJson(json);
  if (!summary.ok()) return Damaged(manifest, summary.status().message());
  ASSIGN_OR_RETURN(TokenReader tokens, TokenReader::Open(folder + "/tokens"));
  if (tokens.size() != summary->tokens) return Damaged(manifest, "it counts other tokens");
  return CacheEntry{.tokens = std::move(tokens), .summary = *std::move(summary)};
}

absl::StatusOr<CacheEntry> CachedTokens(const TokenCacheSettings& settings,
                                        const CacheRequest& request, const std::stop_token& stop) {
  if (settings.folder.empty()) return Unusable(absl::NotFoundError("the user has no home folder"));
  return EntryMaker(settings, request, stop).Get();
}

}  // namespace lockstep
