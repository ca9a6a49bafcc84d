#include "common/corpus/source_files.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/corpus/paths.h"

namespace lockstep {
namespace {

using NamedFormat = std::pair<std::string_view, SourceFormat>;

constexpr auto kFormats = std::to_array<NamedFormat>({{"text", SourceFormat::kText},
                                                      {"jsonl", SourceFormat::kJsonLines},
                                                      {"parquet", SourceFormat::kParquet},
                                                      {"megatron", SourceFormat::kMegatron}});

constexpr auto kExtensions = std::to_array<NamedFormat>({{".txt", SourceFormat::kText},
                                                         {".json", SourceFormat::kJsonLines},
                                                         {".jsonl", SourceFormat::kJsonLines},
                                                         {".ndjson", SourceFormat::kJsonLines},
                                                         {".parquet", SourceFormat::kParquet},
                                                         {".bin", SourceFormat::kMegatron},
                                                         {".idx", SourceFormat::kMegatron}});

std::optional<SourceFormat> FormatOfName(std::string_view path) {
  if (HasCompressedName(path)) path = path.substr(0, path.rfind('.'));
  for (const auto& [extension, format] : kExtensions) {
    if (absl::EndsWithIgnoreCase(path, extension)) return format;
  }
  return std::nullopt;
}

// A dataset's folder also holds files about the data, such as README.md and dataset_info.json.
bool IsData(const std::string& path, std::optional<SourceFormat> wanted) {
  if (wanted == SourceFormat::kText) return true;
  const std::optional<SourceFormat> format = FormatOfName(path);
  return wanted ? format == wanted : format && !absl::EndsWithIgnoreCase(path, ".json");
}

absl::StatusOr<SourceFile> Describe(const std::string& path, SourceFormat format) {
  struct stat info = {};
  if (stat(path.c_str(), &info) != 0)
    return absl::ErrnoToStatus(errno, path + ": cannot be opened");
  if (!S_ISREG(info.st_mode)) return absl::InvalidArgumentError(path + ": is not a regular file");
  const auto nanoseconds = [](const timespec& time) {
    return static_cast<int64_t>(uint64_t{1'000'000'000} * time.tv_sec + time.tv_nsec);
  };
  const bool of_pair =
      format == SourceFormat::kMegatron && (path.ends_with(".bin") || path.ends_with(".idx"));
  return SourceFile{.path = of_pair ? path.substr(0, path.size() - 4) : path,
                    .format = format,
                    .size = info.st_size,
                    .modified = nanoseconds(info.st_mtim),
                    .changed = nanoseconds(info.st_ctim)};
}

absl::StatusOr<std::vector<FoundPath>> Find(const std::string& path) {
  ASSIGN_OR_RETURN(std::vector<FoundPath> found, ExpandPath(path));
  if (!found.empty()) return found;
  // Megatron names a pair without its extensions.
  if (access((path + ".idx").c_str(), F_OK) == 0) return std::vector<FoundPath>{{path + ".idx"}};
  if (access(path.c_str(), F_OK) == 0) return found;
  if (path.find_first_of("*?[") == std::string::npos) {
    return absl::ErrnoToStatus(errno, path + ": cannot be opened");
  }
  return absl::NotFoundError(path + ": matches no file");
}

}  // namespace

bool HasCompressedName(std::string_view path) {
  return absl::EndsWithIgnoreCase(path, ".gz") || absl::EndsWithIgnoreCase(path, ".zst") ||
         absl::EndsWithIgnoreCase(path, ".zstd");
}

absl::StatusOr<std::vector<SourceFile>> ListSource(const SourceSpec& source) {
  std::optional<SourceFormat> wanted;
  if (!source.format.empty()) {
    const auto* named = std::ranges::find(kFormats, source.format, &NamedFormat::first);
    if (named == kFormats.end()) {
      return absl::InvalidArgumentError(
          absl::StrCat("the format '", source.format, "' is not text, jsonl, parquet or megatron"));
    }
    wanted = named->second;
  }

  ASSIGN_OR_RETURN(const std::vector<FoundPath> found, Find(source.path));
  std::vector<SourceFile> files;
  for (const auto& [path, in_folder] : found) {
    if (in_folder && !IsData(path, wanted)) continue;
    const SourceFormat format = wanted.value_or(FormatOfName(path).value_or(SourceFormat::kText));
    const bool has_fields = format == SourceFormat::kJsonLines || format == SourceFormat::kParquet;
    if (source.names_fields() && !has_fields) {
      if (in_folder) continue;
      return absl::InvalidArgumentError(
          path + ": has no fields to choose from; if it is JSON Lines or Parquet, give the format");
    }
    ASSIGN_OR_RETURN(SourceFile file, Describe(path, format));
    files.push_back(std::move(file));
  }
  // The two files of a pair count once.
  std::ranges::sort(files, {}, &SourceFile::path);
  const auto repeated = std::ranges::unique(files, [](const SourceFile& a, const SourceFile& b) {
    return a.path == b.path && a.format == b.format;
  });
  files.erase(repeated.begin(), repeated.end());
  if (!files.empty()) return files;
  return absl::NotFoundError(absl::StrCat(source.path, ": is a folder without ",
                                          wanted ? source.format
                                          : source.names_fields()
                                              ? ".jsonl or .parquet"
                                              : ".txt, .jsonl, .parquet or .idx",
                                          " files; a pattern such as *.md takes others"));
}

}  // namespace lockstep
